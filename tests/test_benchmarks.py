"""The benchmark at a tiny scale. Its cases check their own work; nothing here judges speed."""

import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from math import isfinite
from unittest.mock import MagicMock

import pytest

from benchmarks.__main__ import main
from benchmarks.contenders import is_ours
from benchmarks.contenders.in_memory import Aiodefer, open_contender
from benchmarks.harness.cases import Case, Entrant, Figure, Row, Target, WorkNotDoneError
from benchmarks.harness.running import PROJECT, Outcome, run_here
from benchmarks.harness.tables import to_table
from benchmarks.page import TABLES
from benchmarks.suites import CASES

NOT_IN_THE_TEST_GROUP = {
    "aiojobs",
    "aiolimiter",
    "APScheduler",
    "DBOS",
    "PgQueuer",
    "Procrastinate",
    "aiodefer-postgres",
}

TIME = Figure("Time", "ms")
OURS, THEIRS = Entrant("ours", 10), Entrant("theirs", 10)


def each_contender_once():
    for case in CASES.values():
        # One case is enough to try every loop.
        distinct = {
            (each.name, case.name == "burst" and each.loop, each.backlog, each.variant): each
            for each in reversed(case.entrants)
            if each.name not in NOT_IN_THE_TEST_GROUP
        }
        for entrant in distinct.values():
            yield pytest.param(case, entrant, id=f"{case.name}-{entrant}")


def run_tiny(case, entrant):
    size = 3 if case.name in ("stored_lateness", "renewal") else 40
    return run_here(case, entrant, size / entrant.size)


@pytest.mark.parametrize(("case", "entrant"), list(each_contender_once()))
def test_a_contender_does_its_work_and_fills_its_rows(case, entrant):
    reading = run_tiny(case, entrant)

    needed = {row.figure for row in case.rows if row.subject == entrant}
    needed |= {row.baseline_figure or row.figure for row in case.rows if row.baseline == entrant}
    assert {figure.label for figure in needed} <= reading.keys()
    assert all(map(isfinite, reading.values()))


@pytest.mark.parametrize(
    ("name", "distort", "complaint"),
    [
        ("burst", lambda delays: delays * 2, "80 jobs ran"),
        ("memory", lambda delays: delays[1:], "only 39 of 40"),
        ("lateness", lambda delays: [0], "started early"),
    ],
)
def test_wrong_work_gives_no_figure(monkeypatch, name, distort, complaint):
    schedule = Aiodefer.schedule

    async def schedule_wrongly(self, delays, callback):
        await schedule(self, distort(delays), callback)

    monkeypatch.setattr(Aiodefer, "schedule", schedule_wrongly)
    # At full size, so that no pause of the machine can make every early job punctual.
    size = 1000 if name == "lateness" else 40
    with pytest.raises(WorkNotDoneError, match=complaint):
        run_here(CASES[name], Entrant("aiodefer", size), 1)


@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        # The ratio of the medians would be 1.
        (Target("≤", 0.6), "| 0.500x (0.500x to 3.00x) | ≤ 0.6x | met |"),
        (Target("≥", 0.6), "| 0.500x (0.500x to 3.00x) | ≥ 0.6x | **missed** |"),
        (Target("≤", 0.001, "excess"), "| -1.00 ms (-2.00 ms to +2.00 ms) | ≤ +1.00 ms | met |"),
    ],
)
def test_rounds_are_compared_before_they_are_summed_up(target, verdict):
    readings = {
        OURS: [{"Time": seconds} for seconds in (0.001, 0.002, 0.003)],
        THEIRS: [{"Time": seconds} for seconds in (0.002, 0.004, 0.001)],
    }
    table = to_table(Case(None, (Row(TIME, OURS, THEIRS, target),)), readings, 1)
    assert table.endswith(f"| ours (10) | 2.00 ms | theirs (10) | 2.00 ms {verdict}")


def test_a_failed_contender_fails_the_run_but_spares_the_other_rows(monkeypatch, capsys):
    case = CASES["next_after"]
    [row] = case.rows
    rows = (replace(row, subject=Entrant("unknown", 100)), row)
    monkeypatch.setitem(CASES, case.name, replace(case, rows=rows))

    assert main([case.name, "--rounds=1", "--scale=0.01"]) == 1

    printed = capsys.readouterr()
    broken, sound = printed.out.splitlines()[-2:]
    assert broken.endswith("| failed |")
    assert "aiodefer (100)" in sound
    assert "failed" not in sound
    assert "unknown/asyncio/100 failed" in printed.err


def test_solo_runs_one_contender_in_this_process(monkeypatch, capsys):
    monkeypatch.setattr("subprocess.run", None)
    assert main(["burst", "--solo=call_later/uvloop", "--scale=0.001"]) == 0
    assert json.loads(capsys.readouterr().out).keys() == {"CPU per job"}


def test_before_imports_the_other_source_for_our_contenders_alone(tmp_path, capsys):
    (tmp_path / "aiodefer").mkdir()
    (tmp_path / "aiodefer" / "__init__.py").write_text("raise ImportError('the other source')")

    assert main(["next_after", "--rounds=1", "--scale=0.01", f"--before={tmp_path}"]) == 1

    printed = capsys.readouterr()
    *now, median_before, _ = printed.out.splitlines()[-1].strip("|").split("|")
    assert "failed" not in "".join(now)
    assert median_before.strip() == "failed"
    assert printed.err.count("ImportError: the other source") == 1
    assert f"aiodefer/none/10000 from {tmp_path.resolve()} failed" in printed.err


def test_the_cases_load_without_extras_and_without_the_names_that_0_1_lacks():
    program = """
import sys, aiodefer
del aiodefer.Calendar, aiodefer.Limit, aiodefer.RRule, aiodefer.Snooze, aiodefer.parse_trigger
import benchmarks.__main__
print(*sorted({"httpx", "pydantic", "starlette"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=PROJECT, text=True) == "\n"


@pytest.mark.parametrize(("baseline", "ratio"), [("call_later", "4.00x"), ("aiodefer", "2.00x")])
def test_before_shares_a_baseline_unless_that_is_ours_too(tmp_path, baseline, ratio):
    row = Row(TIME, Entrant("listening", 10), Entrant(baseline, 10)).with_before(tmp_path, is_ours)
    readings = {
        each: [{"Time": (0.002 if each.source else 0.001) * (2 if each.name != baseline else 1)}]
        for each in row.entrants
    }
    assert to_table(Case(None, (row,)), readings, 1).endswith(
        f"| 2.00x |  |  | 4.00 ms | {ratio} |"
    )


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
def test_the_eager_baseline_runs_a_callback_within_its_timer():
    async def find_order(name):
        order, loop = [], asyncio.get_running_loop()

        async def job():
            order.append("job")

        async with open_contender(name) as contender:
            await contender.schedule([0], job)
            loop.call_later(1e-6, order.append, "next timer")
            time.sleep(0.02)  # Both are due in the same turn.
            await asyncio.sleep(0.01)
        return order

    assert asyncio.run(find_order("eager")) == ["job", "next timer"]
    assert asyncio.run(find_order("call_later")) == ["next timer", "job"]


@pytest.fixture
def measured(monkeypatch):
    """The cases that `main` ran. In their readings aiodefer takes 3 µs, and any other 2 µs."""
    cases = {}

    def make_up_readings(case, rounds, scale):
        cases[case.name] = case
        labels = [
            each.label for row in case.rows for each in (row.figure, row.baseline_figure) if each
        ]
        readings = {
            each: [dict.fromkeys(labels, 3e-6 if is_ours(each) else 2e-6)] for each in case.entrants
        }
        return Outcome(readings, {})

    monkeypatch.setattr("benchmarks.__main__.run_rounds", make_up_readings)
    monkeypatch.setattr("benchmarks.__main__.ExitStack", MagicMock)  # Starts no database.
    return cases


def test_long_cases_are_opt_in(measured):
    main([])
    assert next(iter(measured)) == "batches"
    assert {"groups", "drain"} <= measured.keys()
    assert not {"stalls", "million", "mapping", "drain_at_scale"} & measured.keys()
    main(["all"])
    assert measured.keys() == CASES.keys()


def test_rows_can_be_narrowed(measured):
    main(["burst", "--targets", "--only=uvloop"])
    entrants = measured["burst"].entrants
    assert list(map(str, entrants)) == ["aiodefer/uvloop/100000", "call_later/uvloop/100000"]


def test_the_page_leaves_out_what_was_not_measured(measured, capsys):
    main(["--page", "cancel"])
    cell = "3.00 µs, 1.50\N{MULTIPLICATION SIGN}"
    assert capsys.readouterr().out.endswith(
        "# For docs/performance.md\n\n## Features\n\n"
        f"|  | asyncio | uvloop |\n|---|---|---|\n| Cancel | {cell} | {cell} |\n"
    )


def test_the_benchmark_prints_every_published_line(measured, capsys):
    def find_lines(text):
        sections = (each.partition("\n") for each in text.split("\n## ")[1:])
        return {
            (title, line.split("|")[1], line.count("|"))
            for title, _, body in sections
            if title != "Eager tasks" or sys.version_info >= (3, 12)
            for line in body.splitlines()
            if line.startswith("|")
        }

    main(["--page"])
    published = find_lines((PROJECT / "docs" / "performance.md").read_text(encoding="utf-8"))
    assert published
    assert published <= find_lines(capsys.readouterr().out)


def test_no_two_lines_of_a_table_show_the_same_measurement():
    for table in TABLES:
        cells = [(line.case.name, row) for line in table.lines for row in line.rows if row]
        assert [
            cell for cell, count in Counter(cells).items() if count > 1 and cell[1].baseline
        ] == []


def test_list_takes_suites_and_cases(capsys):
    assert main(["--list", "triggers", "churn"]) == 0
    listed = capsys.readouterr().out
    assert "triggers debounce:" in listed
    assert "scale churn:" in listed
    assert "burst" not in listed


@pytest.mark.parametrize(
    "arguments",
    [
        ["nothing"],
        ["--scale=0"],
        ["--rounds=0"],
        ["core", "--solo=aiodefer"],
        ["burst", "--solo=nobody"],
        ["burst", "--only=nobody"],
        ["burst", "--before=nowhere"],
        ["burst", "--chart=chart.svg"],
    ],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
