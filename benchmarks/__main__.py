"""Measure aiodefer against its baselines and competitors, and print Markdown tables.

Each contender runs in a fresh process, taking turns, for several rounds. A ratio is the median of
the rounds' ratios, followed by their range. The exit status is 1 if a contender failed; a missed
target is only reported.

With no name it runs the quick cases, in under five minutes. The name `all` adds the opt-in ones.

To try a change against another checkout, and to profile one contender:

    python -m benchmarks batches --targets --only asyncio --before ../released/src
    python -m cProfile -s tottime -m benchmarks burst --solo aiodefer/uvloop
"""

import argparse
import json
import logging
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from math import inf
from pathlib import Path

from .contenders import is_ours
from .harness.cases import Case, Row
from .harness.machine import describe_machine
from .harness.running import run_here, run_rounds
from .harness.tables import to_table
from .page import rows_on_page, to_page
from .suites import CASES, SUITES


def main(argv: list[str] | None = None) -> int:
    parser = _build_parser()
    options = parser.parse_args(argv)
    groups = {"all": list(CASES.values()), **SUITES, **{name: [CASES[name]] for name in CASES}}
    if unknown := [name for name in options.names if name not in groups]:
        parser.error(f"no suite or case is called {unknown[0]!r}; see --list")
    if options.before and not (options.before / "aiodefer" / "__init__.py").is_file():
        parser.error(f"{options.before} holds no package aiodefer; give --before a checkout's src")
    if options.before and options.solo:
        parser.error("--solo runs in this process; set PYTHONPATH instead of --before")
    if not 0 < options.scale < inf or (options.rounds is not None and options.rounds < 1):
        parser.error("--scale and --rounds must be positive")
    cases = list(dict.fromkeys(case for name in options.names for case in groups[name]))
    takes_all = options.list or options.page
    cases = cases or [case for case in CASES.values() if takes_all or not case.is_opt_in]
    cases = [replace(case, rows=rows) for case in cases if (rows := _choose_rows(case, options))]
    if options.chart and (options.only or not any(case.draw for case in cases)):
        parser.error("--chart needs the whole of wheel_or_heap")
    if not cases:
        parser.error("no row is left to measure; see --list")

    if options.list:
        _list(cases)
        return 0
    if options.solo is None:
        return _compare(cases, options)

    if len(cases) != 1:
        parser.error("--solo needs exactly one case")
    [case] = cases
    try:
        entrant = case.find_entrant(options.solo)
    except LookupError as error:
        parser.error(str(error))
    with case.setting():
        print(json.dumps(run_here(case, entrant, options.scale)))
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="SUITE or CASE", help=f"{', '.join(SUITES)}, a case, or all")
    add("--rounds", type=int, metavar="N", help="by default each case has its own number")
    add("--scale", type=float, default=1.0, metavar="F", help="multiply every workload by this")
    add("--targets", action="store_true", help="only the rows that have a target")
    add("--only", metavar="PART", help="only these contenders' rows: uvloop, aiodefer/trio, 10000")
    add("--before", type=Path, metavar="SRC", help="measure this source too, in the same rounds")
    add("--page", action="store_true", help="only docs/performance.md's rows; end with its tables")
    add("--list", action="store_true", help="show the cases and their contenders")
    add("--solo", metavar="NAME[/LOOP[/SIZE]]", help="run one contender here, once; print JSON")
    add("--chart", type=Path, metavar="SVG", help="where wheel_or_heap draws its chart")
    return parser


def _choose_rows(case: Case, options: argparse.Namespace) -> tuple[Row, ...]:
    rows = rows_on_page(case) if options.page else case.rows
    if options.targets:
        rows = [row for row in rows if row.target]
    if options.only:
        rows = [row for row in rows if f"/{options.only}/" in f"/{row.subject}/"]
    if options.before:
        rows = [row.with_before(options.before.resolve(), is_ours) for row in rows]
    return tuple(rows)


def _list(cases: list[Case]) -> None:
    suite_of = {case.name: suite for suite, members in SUITES.items() for case in members}
    for case in cases:
        note = " Opt-in." if case.is_opt_in else ""
        print(f"{suite_of[case.name]} {case.name}: {case.summary}{note}")
        print(f"    {' '.join(map(str, case.entrants))}")


def _compare(cases: list[Case], options: argparse.Namespace) -> int:
    scale, chart = options.scale, options.chart
    print(describe_machine())
    if scale != 1:
        print(f"\nWorkloads are scaled by {scale:g}. The targets are meant for full scale.")
    has_failed, readings = False, {}
    with ExitStack() as settings:
        for case in cases:
            settings.enter_context(case.setting())
            began, count = time.monotonic(), options.rounds or case.rounds
            outcome = run_rounds(case, count, scale)
            readings[case.name] = outcome.readings
            print(f"\n### {case.name}\n\n{case.summary} Rounds: {count}.\n")
            print(to_table(case, outcome.readings, scale), flush=True)
            print(f"{case.name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
            for entrant, reason in outcome.failures.items():
                print(f"{case.name}: {entrant} failed: {reason}", file=sys.stderr)
                has_failed = True
            if case.draw and chart and not outcome.failures:
                current = (each for each in case.entrants if each.source is None)
                case.draw({each.scaled(scale): outcome.readings[each] for each in current}, chart)
    if options.page:
        print("\n# For docs/performance.md", *to_page(readings), sep="\n\n")
    return int(has_failed)


if __name__ == "__main__":
    logging.getLogger("aiodefer").setLevel(logging.ERROR)  # Some cases drop jobs on purpose.
    sys.exit(main())
