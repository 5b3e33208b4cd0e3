"""Readings as Markdown tables."""

from collections.abc import Callable
from math import floor, log10
from statistics import median

from .cases import Case, Entrant, Figure, Readings, Row

_HEADER = ("Figure", "Loop", "Contender (size)", "Median", "Against", "Median", "Ratio (range)")
_TIMES = "\N{MULTIPLICATION SIGN}"
_PER_SECOND = {"ms": 1e3, "µs": 1e6}


def to_table(case: Case, readings: Readings, scale: float) -> str:
    """Every row of a case, with its range and its target."""
    header = [*_HEADER, "Target", "Result"]
    lines = [_to_cells(row, readings, scale) for row in case.rows]
    if any(row.before for row in case.rows):
        header += ["Median before", "Ratio before (range)"]
        for row, cells in zip(case.rows, lines, strict=True):
            cells += _cells_before(row.before, readings) if row.before else ["", ""]
    return to_markdown(header, lines)


def to_cell(row: Row, readings: Readings) -> str:
    """A row in brief: its median, and its ratio if it has a baseline."""
    ours, theirs = _series(row, readings)
    figure = _show_median(ours, row.figure)
    if row.baseline is None:
        return figure
    return f"{figure}, {_judge(row, ours, theirs)[0].replace('x', _TIMES)}"


def to_markdown(header: list[str], lines: list[list[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (header, *lines))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def _series(row: Row, readings: Readings) -> tuple[list[float], list[float]]:
    """The subject's figure in each round, and the baseline's. A failed entrant has none."""
    baseline_figure = row.baseline_figure or row.figure
    return (
        [each[row.figure.label] for each in readings.get(row.subject, ())],
        [each[baseline_figure.label] for each in readings.get(row.baseline, ())],
    )


def _cells_before(row: Row, readings: Readings) -> list[str]:
    ours, theirs = _series(row, readings)
    return [_show_median(ours, row.figure), _judge(row, ours, theirs)[0]]


def _to_cells(row: Row, readings: Readings, scale: float) -> list[str]:
    baseline_figure = row.baseline_figure or row.figure
    ours, theirs = _series(row, readings)
    against = ["", ""]
    if row.baseline is not None:
        name = _describe(row.baseline.scaled(scale))
        if row.baseline_figure is not None:
            name = f"{name}: {baseline_figure.label}"
        against = [name, _show_median(theirs, baseline_figure)]
    return [
        row.figure.label,
        row.subject.loop,
        _describe(row.subject.scaled(scale)),
        _show_median(ours, row.figure),
        *against,
        *_judge(row, ours, theirs),
    ]


def _judge(row: Row, ours: list[float], theirs: list[float]) -> list[str]:
    """The comparison, the target and the result. Rounds are compared first, then summed up."""
    target = row.target
    kind = "ratio" if target is None else target.of
    if not ours or (row.baseline is not None and not theirs):
        return ["", _show_target(row), "failed"]
    if row.baseline is None:
        scores, comparison = ours, ""
    elif kind == "excess":
        scores = [a - b for a, b in zip(ours, theirs, strict=True)]
        comparison = _show_spread(scores, lambda excess: _show_excess(excess, row.figure))
    elif min(theirs) > 0:
        scores = [a / b for a, b in zip(ours, theirs, strict=True)]
        comparison = _show_spread(scores, lambda ratio: f"{_round(ratio)}x")
    else:
        return ["undefined", _show_target(row), ""]
    result = "" if target is None else "met" if target.is_met_by(median(scores)) else "**missed**"
    return [comparison, _show_target(row), result]


def _show_target(row: Row) -> str:
    if (target := row.target) is None:
        return ""
    if target.of == "ratio":
        return f"{target.relation} {target.bound:g}x"
    show = _show_excess if target.of == "excess" else _show
    return f"{target.relation} {show(target.bound, row.figure)}"


def _describe(entrant: Entrant) -> str:
    notes = [f"{entrant.size:,}"]
    if entrant.workers > 1:
        notes.append(f"{entrant.workers} workers")
    if entrant.backlog:
        notes.append(f"{entrant.backlog:,} {entrant.variant or 'not due'}")
    elif entrant.variant:
        notes.append(entrant.variant)
    return f"{entrant.name} ({'; '.join(notes)})"


def _show_median(values: list[float], figure: Figure) -> str:
    return _show(median(values), figure) if values else "failed"


def _show_spread(scores: list[float], show: Callable[[float], str]) -> str:
    spread = f" ({show(min(scores))} to {show(max(scores))})" if len(scores) > 1 else ""
    return show(median(scores)) + spread


def _show_excess(value: float, figure: Figure) -> str:
    return ("+" if value >= 0 else "") + _show(value, figure)


def _show(value: float, figure: Figure) -> str:
    if not figure.unit:
        return f"{value:,.0f}"
    return f"{_round(value * _PER_SECOND.get(figure.unit, 1))} {figure.unit}"


def _round(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    decimals = max(0, 2 - floor(log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"
