"""Stored jobs as a table or as JSON."""

import json
import sys
from dataclasses import asdict

from aiodefer.durable._rules.row import StoredJob

_MAX_CELL_WIDTH = 60


def print_json(jobs: list[StoredJob]) -> None:
    print(json.dumps([asdict(job) | {"due_at": job.due_at.isoformat()} for job in jobs]))


def print_table(jobs: list[StoredJob]) -> None:
    rows = [["ID", "STATE", "DUE", "ATTEMPTS", "NAME", "KEY", "ARGS", "LAST ERROR"]]
    for job in jobs:
        due_at = job.due_at.isoformat(timespec="seconds").replace("+00:00", "Z")
        args = json.dumps(job.args, ensure_ascii=False)
        cells = job.id, job.state, due_at, job.attempts, job.name, job.key, args, job.last_error
        rows.append([_to_cell(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _to_cell(value: object) -> str:
    """Stored text comes from anywhere, and must not be able to command the terminal."""
    text = "-" if value is None else str(value)[: _MAX_CELL_WIDTH + 1]
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    encoding = sys.stdout.encoding or "ascii"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return text if len(text) <= _MAX_CELL_WIDTH else f"{text[: _MAX_CELL_WIDTH - 3]}..."
