"""What mypy and pyright make of a user's program."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .durable.conftest import skip_for_want_of

PROGRAM = Path(__file__).with_name("typed_program.py")
ROOT = PROGRAM.parents[1]


def command_of(checker):
    if checker == "mypy":  # From the root, it shares the cache of `make lint`.
        return [sys.executable, "-m", "mypy", "--strict"]
    places = os.pathsep.join([str(Path(sys.prefix, "node_modules", ".bin")), os.environ["PATH"]])
    if (pyright := shutil.which("pyright", path=places)) is None:
        skip_for_want_of("pyright is not installed: npm install --prefix .venv pyright")
    return [pyright, "--pythonpath", sys.executable]


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_a_checker_refuses_exactly_the_wrong_lines(checker):
    command = [*command_of(checker), PROGRAM]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    refused = re.findall(r"typed_program\.py:(\d+):(?:\d+ -)? error", report)
    lines = enumerate(PROGRAM.read_text().splitlines(), 1)
    assert set(map(int, refused)) == {n for n, line in lines if line.endswith("# wrong")}, report
