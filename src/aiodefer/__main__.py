"""The `aiodefer` command. Only the subcommands that use a store import `aiodefer.durable`."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import import_module
from typing import Any, NoReturn

from ._checks import printable
from ._errors import AiodeferError
from ._policy import Cron, parse_trigger
from ._policy.cron.dialects import DIALECTS, DialectName
from ._policy.cron.zone import to_zone
from ._policy.rrule.lines import looks_like_rule
from ._policy.slots import Slots
from ._policy.timescales import WallScale, to_datetime, to_micros

# The commands that take one job, or else an option for many.
_EITHER_OR = {
    "pause": ("key", "task"),
    "resume": ("key", "task"),
    "retry": ("id", "all"),
    "delete": ("id", "all"),
}
# The modules of the commands that are not in `_cli.commands`.
_HOMES = {
    "dashboard": "dashboard._command",
    "show": "_cli.show",
    "stats": "_cli.stats",
    "worker": "_cli.run_worker",
}


class _DiscreetParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse quotes the arguments that it refuses, and a URL may hold a password.
        super().error(re.sub(r"(://|password=).*", r"\1...", message, flags=re.DOTALL))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _url(text: str) -> str:
    if text != "-":
        return text
    if not (url := os.environ.get("AIODEFER_URL", "")).strip():
        raise argparse.ArgumentTypeError("- stands for $AIODEFER_URL, which is not set")
    return url


def _build_parser() -> argparse.ArgumentParser:
    parser = _DiscreetParser(
        prog="aiodefer", description="Run and inspect stored jobs; try out a cron."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str, *, url: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        if url:
            command.add_argument(
                "url",
                metavar="URL",
                type=_url,
                help="sqlite:///jobs.db, postgresql://..., or - for $AIODEFER_URL",
            )
            command.add_argument("--schema", help="the PostgreSQL schema that holds the store")
        return command

    def add_listing(name: str, summary: str) -> argparse.ArgumentParser:
        command = add(name, summary)
        command.add_argument(
            "--limit", type=_count, default=100, help="at most so many (default: 100)"
        )
        command.add_argument(
            "--json", dest="as_json", action="store_true", help="print a JSON array, not a table"
        )
        return command

    def add_filters(command: argparse.ArgumentParser) -> None:
        command.add_argument("--name", help="only of this task")
        command.add_argument("--tag", help="only with this tag")

    def add_bulk(name: str, summary: str) -> argparse.ArgumentParser:
        command = add(name, summary)
        # With nargs="?", argparse would miss an ID that comes after an option.
        command.add_argument("id", metavar="ID", type=int, help="unless --all").required = False
        command.add_argument("--all", action="store_true", help="every job that matches, not one")
        add_filters(command)
        return command

    worker = add("worker", "run stored jobs until SIGTERM or SIGINT, then drain", url=False)
    worker.add_argument(
        "target",
        metavar="MODULE:ATTRIBUTE",
        help="a DurableScheduler, or a function that gives one",
    )
    worker.add_argument(
        "--queue", dest="queues", metavar="QUEUE", action="append", help="only this one; repeatable"
    )
    worker.add_argument("--concurrency", metavar="N", type=_count, help="how many jobs at once")

    jobs = add_listing("jobs", "list stored jobs, soonest first")
    jobs.add_argument(
        "--state", choices=["pending", "running", "failed", "cancelled"], help="only these"
    )
    add_filters(jobs)

    show = add("show", "show one job, why it waits, its progress, steps and attempts")
    show.add_argument("id", metavar="ID", type=int)
    show.add_argument("--json", dest="as_json", action="store_true", help="print a JSON object")

    history = add_listing("history", "list ended attempts, newest first")
    history.add_argument("--name", help="only of this task")
    history.add_argument("--key", help="only with this key")
    history.add_argument(
        "--outcome",
        choices=["succeeded", "failed", "snoozed", "suspended", "interrupted", "lapsed", "expired"],
        help="only these",
    )

    stats = add("stats", "show the tasks and the workers, and what is amiss")
    stats.add_argument("--json", dest="as_json", action="store_true", help="print a JSON object")
    stats.add_argument(
        "--max-lateness",
        metavar="SECONDS",
        type=float,
        help="exit with 1 if a job has waited longer for a worker",
    )

    for name, summary in (("pause", "hold back"), ("resume", "end the pause of")):
        command = add(name, f"{summary} the job with a key, or all jobs of a task")
        command.add_argument("key", metavar="KEY", help="unless --task").required = False
        command.add_argument("--task", metavar="NAME", help="this task, on every worker")
    add("run-now", "run the job with a key now").add_argument("key", metavar="KEY")

    send = add("send", "give a signal to the job with a key, for its steps.receive")
    send.add_argument("key", metavar="KEY")
    send.add_argument("name", metavar="NAME", help="the name of the signal")
    send.add_argument("text", metavar="JSON", help="its value (default: null)").required = False

    cancel = add("cancel", "cancel the jobs with a key")
    cancel.add_argument("key", metavar="KEY")
    cancel.add_argument("--interrupt", action="store_true", help="also cut a run short")

    add_bulk("retry", "run a failed job again, or many").add_argument(
        "--spread", metavar="SECONDS", type=float, help="let them fall due over so long"
    )
    add_bulk("delete", "remove a job, whatever its state, or many").add_argument(
        "--state", choices=["pending", "running", "failed"], help="required with --all"
    )

    add("migrate", "create the store, or upgrade it while it is in use").add_argument(
        "--sql", action="store_true", help="change nothing; print the SQL, and the role's grants"
    )

    dashboard = add("dashboard", "serve the dashboard on 127.0.0.1, behind a token in its link")
    dashboard.add_argument("--port", metavar="N", type=int, default=0, help="default: a free one")
    dashboard.add_argument(
        "--allow-changes", action="store_true", help="let it retry, cancel and pause jobs"
    )

    cron = add("cron", "print the next times of a cron expression, a period or a rule", url=False)
    cron.add_argument("expression", metavar="TEXT", help="in quotes, as in '30 2 * * *'")
    cron.add_argument("--tz", metavar="ZONE", default="UTC", help="an IANA name (default: UTC)")
    cron.add_argument("--dialect", choices=DIALECTS, help="the system that it was written for")
    cron.add_argument("--count", type=_count, default=5, help="how many times (default: 5)")
    return parser


def _parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    parser = _build_parser()
    options = vars(parser.parse_args(arguments))
    name = options["command"]
    if name in _EITHER_OR:
        target, other = _EITHER_OR[name]
        if (options[target] is None) == (options[other] in (None, False)):
            parser.error(f"{name} takes either {target.upper()} or --{other}")
    if options.pop("all", False):
        if name == "delete" and options["state"] is None:
            parser.error("delete --all needs --state, such as --state failed")
    elif name in ("retry", "delete"):
        for each in ("name", "tag", "state", "spread"):
            if options.get(each) is not None:
                parser.error(f"--{each} goes with --all, and not with an ID")
    return options


def _cron(expression: str, tz: str, dialect: DialectName | None, count: int) -> None:
    now, start = datetime.now(UTC).astimezone(to_zone(tz)), None
    if looks_like_rule(expression) and "DTSTART" not in expression.upper():
        start = now.replace(hour=0, minute=0, second=0, microsecond=0)
        print(f"aiodefer: the rule has no DTSTART; taking {start.isoformat()}", file=sys.stderr)
    if dialect is None:
        trigger = parse_trigger(expression, tz=tz, start=start)
    else:
        trigger = Cron(expression, tz=tz, dialect=dialect)
    slots = Slots.begin(trigger, WallScale(lambda: to_micros(now.replace(microsecond=0))))
    for _ in range(count):
        if slots.slot is None:
            print("aiodefer: it has no later time", file=sys.stderr)
            break
        moment = to_datetime(int(slots.slot)).astimezone(getattr(trigger, "tz", now.tzinfo))
        print(f"{moment.isoformat()}  {moment:%a}")
        slots.step()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parse(arguments)
    name = options.pop("command").replace("-", "_")
    home = f"aiodefer.{_HOMES.get(name, '_cli.commands')}"
    try:
        command = _cron if name == "cron" else getattr(import_module(home), name)
        command(**options)
        sys.stdout.flush()
    except (AiodeferError, ImportError, TypeError, ValueError) as error:
        # A database's message can quote stored text, which must not command the terminal.
        print(f"aiodefer: {printable(str(error))}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # As in `aiodefer jobs URL | head`. Python flushes again at exit, so that must succeed.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


if __name__ == "__main__":
    sys.exit(main())
