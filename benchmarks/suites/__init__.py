"""Every case, by suite and by name."""

from . import (
    calendars,
    core,
    dashboard,
    durable,
    finding,
    limits,
    network,
    owning,
    scale,
    steps,
    stored_limits,
    structures,
    triggers,
    waiters,
)

SUITES = {
    "core": core.CASES,
    "limits": limits.CASES,
    "owning": owning.CASES,
    "triggers": triggers.CASES + calendars.CASES,
    "scale": scale.CASES + structures.CASES,
    "durable": [*durable.CASES, *stored_limits.CASES, *waiters.CASES],
    "network": network.CASES,
    "steps": steps.CASES,
    "dashboard": [*dashboard.CASES, *finding.CASES],
}
CASES = {case.name: case for cases in SUITES.values() for case in cases}
