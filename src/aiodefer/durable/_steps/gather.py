"""The transaction of `steps.gather`: it stores the children, or collects how they have ended.

It is a transaction of its own, so it can lock the parent and then any of the children, whose ids
are higher. The step, its plan and all its children are committed together.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiodefer._policy.job_progress import to_progress
from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.payloads import dump_progress
from aiodefer.durable._rules.requests import revive
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.rowset import RowSet
from aiodefer.durable._store.base import Store
from aiodefer.durable._store.sql import to_json
from aiodefer.durable._store.statements import Statements

from .row import MAX_JOB_BYTES, StepRow, digest_of
from .rules import note_wait, own_row, save_step
from .tables import load_steps, write_rows

_CHILDREN_PER_WRITE = 5000
_OF_PLAN = "FROM aiodefer_children WHERE parent_id = :id AND child_id BETWEEN :first AND :last"


class TooLargeError(ValueError):
    """A job's steps would take more than their limit."""

    def __init__(self, size: int) -> None:
        super().__init__(
            f"the steps of this job would take {size:,} bytes, and the limit is "
            f"{MAX_JOB_BYTES >> 20} MiB; store the data elsewhere, and pass ids between steps"
        )


class Plan(NamedTuple):
    """The children of a gather, as they were fixed when it was first reached.

    Attributes:
        ids: The job that each payload has become. One that is stored again has a new id.
    """

    task: str
    priority: int
    trace: str | None
    payloads: list[str]
    groups: list[str | None]
    ids: list[int]


def reach_gather(
    store: Store, claim: Row, new: StepRow, plan: Plan | None, used_bytes: int
) -> StepRow | None:
    """Bring a gather up to date, and return its step. None if the claim has lost its lease.

    It may be sent again when its answer was lost.

    Args:
        new: The step to save, if there is none yet.
        plan: Its children, unless the step is known to be saved.
        used_bytes: What the job's other steps take.
    """
    with store.transaction() as statements:
        locked = statements.lock([claim.id], (), (), "all" if claim.series else "small")
        now = statements.now()
        rows = RowSet(locked(), (), now(), statements.tick)
        if (row := own_row(rows, claim)) is None:
            return None
        plan_key = row.id, digest_of(new.name, "plan")
        load_steps(statements, rows, [(row.id, new.digest), plan_key])
        saved = rows.steps.get((row.id, new.digest))
        if saved is not None and saved.has_answer:
            return saved
        step = saved or new._replace(started_at=rows.now)
        if saved is not None:
            plan = Plan(*json.loads(rows.steps[plan_key].value or ""))
        assert plan is not None
        children = _Children(statements, row, step, plan, rows.now)
        if saved is None or saved.state != "waiting":
            step = step._replace(state="waiting", ended_at=None, error=None)
            if row.is_withdrawn and plan.payloads:
                return step  # The job ends at this wait, so no child is worth storing.
            children.start()
            rows.put_step(StepRow(*plan_key, step.name, "plan", value=to_json(children.plan)))
        if not children.live:
            step = children.collect(used_bytes + step.plan_size)._replace(ended_at=rows.now)
            if step.state == "succeeded":  # Only a retry would need the plan.
                rows.drop_step(rows.steps[plan_key])
                step = step._replace(plan_size=0)
        if step != saved:
            row = save_step(rows, row, claim, step)
        total = len(plan.payloads)
        progress = dump_progress(to_progress(total - len(children.live), total, step.name))
        rows.put(note_wait(row, step)._replace(progress=progress))
        write_rows(statements, rows)
    return step


class _Children:
    """The children of one gather, while their parent is locked."""

    def __init__(
        self, statements: Statements, parent: Row, step: StepRow, plan: Plan, now: Micros
    ) -> None:
        self.plan = plan._replace(ids=plan.ids.copy())
        self._statements = statements
        self._parent = parent
        self._step = step
        self._now = now
        found = statements.ask_many(
            "id, state, last_error",
            "SELECT id, state, last_error FROM aiodefer_jobs"
            " WHERE parent_id = :id AND parent_id IS NOT NULL AND parent_step = :mark",
            id=parent.id,
            mark=step.mark,
        )()
        self.live = {id for id, state, _ in found if state != "failed"}
        self._errors: dict[int, str] = {id: text for id, state, text in found if state == "failed"}

    def start(self) -> None:
        """See that each child which has not succeeded is live: revive it, or store it."""
        statements, plan = self._statements, self.plan
        ids = sorted(self._errors)
        for start in range(0, len(ids), _CHILDREN_PER_WRITE):
            failed = statements.lock(ids[start : start + _CHILDREN_PER_WRITE], (), (), "none")()
            rows = RowSet(failed, (), self._now, tick=0)
            for child in failed:
                revive(rows, child)
                self.live.add(child.id)
            write_rows(statements, rows)
        succeeded = {id for id, outcome, _ in self._ends("NULL") if outcome == "succeeded"}
        missing = [
            n for n, id in enumerate(plan.ids) if id not in self.live and id not in succeeded
        ]
        for start in range(0, len(missing), _CHILDREN_PER_WRITE):
            self._store(missing[start : start + _CHILDREN_PER_WRITE])
        statements.wake_workers(self._now if self.live else None)

    def _store(self, positions: Sequence[int]) -> None:
        plan, parent = self.plan, self._parent
        original = Row(
            id=0,
            name=plan.task,
            key=None,
            args="",
            state="pending",
            due_at=self._now,
            visible_at=self._now,
            priority=plan.priority,
            tag=parent.tag,
            trace=plan.trace,
            parent_id=parent.id,
            parent_step=self._step.mark,
        )
        payloads = [plan.payloads[each] for each in positions]
        groups = [plan.groups[each] for each in positions]
        ids = self._statements.insert_copies(original, payloads, groups if any(groups) else ())()
        for position, id in zip(positions, ids, strict=True):
            plan.ids[position] = id
        self.live.update(ids)

    def collect(self, used_bytes: int) -> StepRow:
        """The step with its answer: the id, the outcome and the result or error of each child."""
        statements = self._statements
        total = f"coalesce(sum({statements.args_size.replace('args', 'value')}), 0)"
        [(size,)] = statements.query(f"SELECT {total} {_OF_PLAN}", **self._bounds)
        if used_bytes + size > MAX_JOB_BYTES:
            raise TooLargeError(used_bytes + size)
        ends = {end[0]: end for end in self._ends("value")}
        # An older release can fail a child, and anyone can delete one, without telling its parent.
        ends |= {id: (id, "failed", error) for id, error in self._errors.items()}
        answer = [ends.get(id) or (id, "cancelled", None) for id in self.plan.ids]
        step = self._step._replace(state="succeeded", value=to_json(answer))
        if failures := sum(outcome != "succeeded" for _, outcome, _ in answer):
            error = f"{failures:,} of {len(answer):,} children did not succeed"
            return step._replace(state="failed", error=error)
        if len(ends) == len(answer):  # Or else some may be another gather's, and go with the job.
            statements.ask(f"DELETE {_OF_PLAN}", **self._bounds)
        return step

    @property
    def _bounds(self) -> dict[str, int]:
        ids = self.plan.ids or [0]
        return {"id": self._parent.id, "first": min(ids), "last": max(ids)}

    def _ends(self, value: str) -> list[Sequence[Any]]:
        """The id, the outcome and this `value` of each child that has ended."""
        select = f"SELECT child_id, outcome, {value} AS value {_OF_PLAN}"
        return self._statements.ask_many("child_id, outcome, value", select, **self._bounds)()
