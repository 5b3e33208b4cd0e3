"""Running entrants: one in this process, or all of a case's in fresh ones, taking turns."""

import asyncio
import gc
import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import anyio.lowlevel

from .cases import Case, Entrant, Reading, Readings

PROJECT = Path(__file__).resolve().parents[2]

# A contender that loses a job would wait for it for ever.
_PATIENCE = 300


@dataclass
class Outcome:
    """An entrant is in one or the other: a failure in any round voids all its readings."""

    readings: Readings
    failures: dict[Entrant, str]


class _ProcessError(Exception):
    """An entrant's process gave no reading."""


def run_on(loop: str, function, *args):
    """Run a coroutine function on the loop of that name."""
    if loop == "trio":
        import trio

        return trio.run(function, *args)
    if loop == "uvloop":
        import uvloop

        return uvloop.run(function(*args))
    return asyncio.run(function(*args))


def run_here(case: Case, entrant: Entrant, scale: float) -> dict[str, float]:
    async def warm_up_and_measure() -> Reading:
        # The meters use anyio, whose first call imports a back end. A baseline must not pay that.
        await anyio.lowlevel.checkpoint()
        gc.collect()
        return await case.measure(entrant.scaled(scale))

    reading = run_on(entrant.loop, warm_up_and_measure)
    return {figure.label: value for figure, value in reading.items()}


def run_rounds(case: Case, rounds: int, scale: float) -> Outcome:
    outcome = Outcome({entrant: [] for entrant in case.entrants}, {})
    for number in range(rounds):
        # Back and forth, so that a machine that drifts favours nobody.
        for entrant in list(outcome.readings)[:: -1 if number % 2 else 1]:
            try:
                outcome.readings[entrant].append(_run_apart(case, entrant, scale))
            except _ProcessError as error:
                del outcome.readings[entrant]
                outcome.failures[entrant] = str(error)
    return outcome


def _run_apart(case: Case, entrant: Entrant, scale: float) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks", case.name]
    command += [f"--solo={replace(entrant, source=None)}", f"--scale={scale}"]
    environment = dict(os.environ)
    if entrant.source:
        paths = [str(entrant.source), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    try:
        child = subprocess.run(
            command, cwd=PROJECT, env=environment, capture_output=True, text=True, timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        raise _ProcessError(f"not finished after {_PATIENCE} s") from None
    if child.returncode:
        raise _ProcessError(f"exit status {child.returncode}\n{child.stderr}")
    return json.loads(child.stdout.splitlines()[-1])
