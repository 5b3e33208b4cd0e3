"""The tables of docs/performance.md, as a choice from the cases' rows."""

from collections.abc import Iterator
from dataclasses import dataclass

from .harness.cases import Case, Figure, Readings, Row
from .harness.tables import to_cell, to_markdown
from .suites import core, durable, limits, network, owning, scale, steps, stored_limits, triggers
from .suites.rows import CPU, CPU_PER_CALL, LATENESS, LOOPS, MEDIAN_LATENESS, MEMORY


@dataclass(frozen=True)
class Line:
    """One figure of one case.

    Attributes:
        cells: For each column a contender as `--solo` names it, or `"contender : baseline"` to
            show their ratio too. An empty one stays empty.
    """

    label: str
    case: Case
    figure: Figure
    cells: tuple[str, ...]

    @property
    def rows(self) -> list[Row | None]:
        return [self._find(*cell.split(" : ")) if cell else None for cell in self.cells]

    def _find(self, subject: str, baseline: str | None = None) -> Row:
        if baseline is None:
            return Row(self.figure, self.case.find_entrant(subject))
        paired = (each for each in self.case.rows if each.baseline is not None)
        # A contender's whole name also begins the names of its variants.
        for row in sorted(paired, key=lambda each: str(each.subject) != subject):
            is_pair = row.subject.answers_to(subject) and row.baseline.answers_to(baseline)
            if is_pair and row.figure == self.figure:
                return row
        raise LookupError(f"{self.case.name} does not compare {subject} with {baseline}")


@dataclass(frozen=True)
class Table:
    """`title` is the heading that it stands under."""

    title: str
    columns: tuple[str, ...]
    lines: tuple[Line, ...]


def _on_loops(subject: str = "aiodefer/{}", baseline: str = "call_later") -> tuple[str, ...]:
    return tuple(f"{subject.format(loop)} : {baseline}" for loop in LOOPS)


def _eager_lines() -> Iterator[Line]:
    if not core.HAS_EAGER_TASKS:
        return
    for label, case in (
        ("Batches of 100", core.batches),
        ("Batches, callback suspends", core.suspending),
        ("Burst of 100,000", core.burst),
    ):
        yield Line(f"{label}, against the plain baseline", case, CPU, _on_loops())
        yield Line(f"{label}, against the eager one", case, CPU, _on_loops(baseline="eager"))


_TRIO = "aiodefer/trio : trio-task"
_NOT_ON_TRIO = (*_on_loops(), "")
_LIBRARIES = tuple(f"{name} : call_later" for name in core.ALTERNATIVES)
_STRUCTURES = ("heap", "hashed", "hierarchical")
_QUEUES = (*durable.STORES, "PgQueuer", "Procrastinate")
_PUNCTUAL = ("aiodefer/asyncio", "call_later/asyncio", "aiodefer/uvloop", "call_later/uvloop")


def _on_stores(variant: str, size: int = 20_000) -> tuple[str, ...]:
    return (*(f"{store}/uvloop/{size}/{variant}".rstrip("/") for store in durable.STORES), "", "")


def _on_postgres(variant: str) -> tuple[str, ...]:
    return (_on_stores(variant)[0], "", "", "")


def _against(variant: str, baseline: str = "") -> tuple[str, ...]:
    pairs = zip(_on_stores(variant, 10_000), _on_stores(baseline, 10_000), strict=True)
    return tuple(subject and f"{subject} : {other}" for subject, other in pairs)


def _with_pgqueuer(label: str, case: Case, figure: Figure, variant: str = "") -> Line:
    """PostgreSQL with its ratio to PgQueuer, and SQLite if the case has it."""
    cells = {}
    for row in case.rows:
        if row.figure == figure and row.subject.variant == variant:
            cells[row.subject.name], cells["PgQueuer"] = str(row.subject), str(row.baseline)
    cells[durable.POSTGRES] += " : PgQueuer"
    return Line(label, case, figure, tuple(cells.get(name, "") for name in _QUEUES))


_COSTS = (
    Line("Batches of 100", core.batches, CPU, (*_on_loops(), _TRIO)),
    Line("Batches, callback suspends", core.suspending, CPU, _NOT_ON_TRIO),
    Line("Burst of 10,000", core.burst, CPU, (*_on_loops("aiodefer/{}/10000"), _TRIO)),
    Line("Burst of 100,000", core.burst, CPU, _NOT_ON_TRIO),
    Line("Memory per pending job", core.memory, MEMORY, (*_on_loops(), _TRIO)),
)
_FEATURES = (
    Line("Cancel", core.cancel, CPU_PER_CALL, _on_loops()),
    Line("Reset", core.reset, CPU_PER_CALL, _on_loops()),
    Line("Debounce", triggers.debounce, CPU_PER_CALL, _on_loops()),
    Line("Key and timeout", core.keyed, CPU, _on_loops()),
    Line("Sync callback", core.sync, CPU, _on_loops()),
    Line("From 4 threads", core.threads, CPU, _on_loops()),
    Line("Idle listener", core.listener, CPU, _on_loops("listening/{}", "aiodefer")),
)
_LIMITS = (
    Line("CPU per job", limits.groups, CPU, ("aiodefer : aiolimiter", "aiolimiter")),
    Line(
        "Memory per waiting job",
        limits.groups_memory,
        MEMORY,
        ("aiodefer : aiolimiter", "aiolimiter"),
    ),
)
_BY_MAP, _BY_QUEUE = "aiodefer/asyncio/1000000", "queue-workers"
_MAP = (
    Line("CPU per item", owning.mapping, CPU, (f"{_BY_MAP} : {_BY_QUEUE}", _BY_QUEUE)),
    Line(
        "Peak memory, against 100,000 items",
        owning.mapping,
        owning.PEAK,
        (f"{_BY_MAP} : aiodefer", ""),
    ),
    Line("Longest stall", owning.mapping, owning.STALL, (_BY_MAP, _BY_QUEUE)),
    Line(
        "Longest stall, collector off",
        owning.mapping,
        owning.STALL,
        (f"{_BY_MAP}/{owning.NO_COLLECTOR}", ""),
    ),
)
_ALTERNATIVES = (
    Line("Batches of 100", core.other_batches, CPU, _LIBRARIES),
    Line("Memory per pending job", core.other_memory, MEMORY, _LIBRARIES),
)
_LATENESS = (
    Line("Lateness, p99", core.lateness, LATENESS, _PUNCTUAL),
    Line("Jobs started early", core.lateness, core.EARLY, _PUNCTUAL),
)
_STALLS = tuple(
    Line(label, case, scale.STALL, (f"{name} : call_later", "call_later"))
    for label, case, name in (
        ("100,000 jobs fall due together", scale.due_together, "heap"),
        ("90% of a million are cancelled", scale.stalls, "cancel"),
        ("A stop drops a million", scale.stalls, "stop"),
    )
)
_TIMERS = (
    Line("CPU per job", scale.million, CPU, _STRUCTURES),
    Line("Memory per pending job", scale.million, MEMORY, _STRUCTURES),
    Line("Stall while 90% are cancelled", scale.mass_cancel, scale.CANCEL_STALL, _STRUCTURES),
)
_STORED = (
    _with_pgqueuer(
        "From `schedule` to the task, at 1 ms", network.latency, network.LATENCY, durable.REMOTE
    ),
    _with_pgqueuer("From `schedule` to the task, local", network.latency, network.LATENCY),
    _with_pgqueuer("One `schedule`, at 1 ms", network.one_schedule, network.CALL, durable.REMOTE),
    _with_pgqueuer("One `schedule`, local", network.one_schedule, network.CALL),
    _with_pgqueuer("Drain, at 1 ms", network.drains, durable.DRAIN_RATE, durable.REMOTE),
    Line("Drain", durable.drain, durable.DRAIN_RATE, _QUEUES),
    _with_pgqueuer("Drain, keyed jobs", network.drains, durable.DRAIN_RATE, durable.KEYED),
    _with_pgqueuer("Drain, 20 tasks", network.drains, durable.DRAIN_RATE, durable.MANY_TASKS),
    Line(
        "Drain, beside priorities, a limit and a pause",
        network.drain_with_neighbours,
        durable.DRAIN_RATE,
        _against(network.NEIGHBOURS),
    ),
    Line(
        "Drain, `history=None`", durable.drain, durable.DRAIN_RATE, _on_postgres(durable.NO_HISTORY)
    ),
    Line(
        "Drain, behind 100,000 of another task",
        durable.drain,
        durable.DRAIN_RATE,
        _on_postgres("backlog=100000"),
    ),
    Line(
        "Drain, pruning a million runs",
        durable.drain_while_pruning,
        durable.DRAIN_RATE,
        _on_stores("backlog=1000000"),
    ),
    Line("Drain, 2 workers", durable.drain_at_scale, durable.DRAIN_RATE, _on_stores("workers=2")),
    Line(
        "Drain, a million more not due",
        durable.drain_at_scale,
        durable.DRAIN_RATE,
        _on_stores("backlog=1000000"),
    ),
    Line(
        "Drain, under a limit",
        stored_limits.limited_drain,
        durable.DRAIN_RATE,
        _against(stored_limits.LIMITED),
    ),
    Line(
        "Drain, past 100,000 of a full group",
        stored_limits.drain_past_waiting,
        durable.DRAIN_RATE,
        _against(f"backlog=100000/{stored_limits.FULL_GROUP}", stored_limits.LIMITED),
    ),
    Line(
        "Drain, past 100,000 of a paused task",
        stored_limits.drain_past_waiting,
        durable.DRAIN_RATE,
        _against(f"backlog=100000/{stored_limits.PAUSED}"),
    ),
    Line("Enqueue", durable.enqueue, durable.ENQUEUE_RATE, _QUEUES),
    Line("Enqueue 100,000 at once", durable.enqueue_many, durable.ENQUEUE_RATE, (*_QUEUES[:3], "")),
    Line("Renew 100 small jobs", durable.renewal, durable.RENEWAL, _on_stores("", size=100)),
    Line(
        "Renew 100 jobs of 1 MB",
        durable.renewal,
        durable.RENEWAL,
        _on_stores(durable.LARGE, size=100),
    ),
    Line("Lateness, p50", durable.stored_lateness, MEDIAN_LATENESS, (*_QUEUES[:3], "")),
    Line("Lateness, p99", durable.stored_lateness, LATENESS, (*_QUEUES[:3], "")),
)

_WORKFLOWS = (f"{durable.POSTGRES} : DBOS", durable.SQLITE, "DBOS")


def _in_steps(label: str, case: Case, figure: Figure) -> Line:
    """Each store with its ratio, from the case's rows of this figure."""
    rows = (row for row in case.rows if row.figure == figure)
    cells = (" : ".join(map(str, row.entrants)) for row in rows)
    return Line(label, case, figure, (*cells, ""))


_STEPS = (
    Line("1,000 workflows of 5 steps", steps.many_workflows, steps.WORKFLOW_RATE, _WORKFLOWS),
    Line("One workflow of 200 steps", steps.long_workflow, steps.DURATION, _WORKFLOWS),
    _in_steps("Drain, beside 100,000 sleepers", steps.sleepers, durable.DRAIN_RATE),
    _in_steps("Memory, beside 100,000 sleepers", steps.sleepers, steps.WORKER_MEMORY),
    _in_steps("`gather` of 10,000, against plain jobs", steps.gather, durable.DRAIN_RATE),
    _in_steps("A child among 100,000, against 10,000", steps.gather, steps.TIME_PER_JOB),
    _in_steps("Reads to replay 1,000 steps", steps.resume, steps.REPLAY_READS),
)

TABLES = (
    Table("A plain job", (*LOOPS, "trio"), _COSTS),
    Table("Eager tasks", LOOPS, tuple(_eager_lines())),
    Table("Features", LOOPS, _FEATURES),
    Table("Limits", ("aiodefer", "By hand"), _LIMITS),
    Table("A map", ("aiodefer", "By hand"), _MAP),
    Table("Alternatives", ("A sleeping task", "aiojobs", "APScheduler"), _ALTERNATIVES),
    Table("Lateness", ("asyncio", "Its baseline", "uvloop", "Its baseline"), _LATENESS),
    Table("Stalls", ("aiodefer", "Baseline"), _STALLS),
    Table("Heap or wheel", ("Heap", "Hashed wheel", "Hierarchical wheel"), _TIMERS),
    Table("Durable jobs", ("PostgreSQL", "SQLite", "PgQueuer", "Procrastinate"), _STORED),
    Table("Steps", ("PostgreSQL", "SQLite", "DBOS"), _STEPS),
)


def rows_on_page(case: Case) -> list[Row]:
    lines = (line for table in TABLES for line in table.lines if line.case is case)
    return list(dict.fromkeys(row for line in lines for row in line.rows if row))


def to_page(readings: dict[str, Readings]) -> Iterator[str]:
    """Each table under its heading, less the lines that lack a reading. The keys name cases."""
    for table in TABLES:
        lines = []
        for line in table.lines:
            measured = readings.get(line.case.name, {})
            if all(each in measured for row in line.rows if row for each in row.entrants):
                cells = (to_cell(row, measured) if row else "" for row in line.rows)
                lines.append([line.label, *cells])
        if lines:
            yield f"## {table.title}\n\n{to_markdown(['', *table.columns], lines)}"
