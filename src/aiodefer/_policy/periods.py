"""Reading a period, as settings files and other schedulers write one."""

import re

from .pasting import unpaste

PERIOD_FORMS = "'5m', '1h30m', '90 seconds', 'PT30S', 'every 5m', '@every 5m' or 'rate(5 minutes)'"

_UNITS = {
    name: seconds
    for names, seconds in {
        "ms millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86_400,
        "w week weeks": 604_800,
    }.items()
    for name in names.split()
}

_NUMBER = r"[0-9]++(?:\.[0-9]++)?"
_TERM = re.compile(rf"({_NUMBER}) ?([a-z]++)(?:(?:, | and | )(?=[0-9]))?")
# Years and months are left out, since they have no one length.
_ISO = re.compile(rf"p((?:{_NUMBER}[wd])*)(?:t((?:{_NUMBER}[hms])+))?")
_MAX_LENGTH = 200


def read_period(text: str) -> float | None:
    """The seconds that `text` stands for, or None if it is in none of the `PERIOD_FORMS`."""
    text = " ".join(unpaste(text).lower().split())
    if len(text) > _MAX_LENGTH:
        return None
    if match := re.fullmatch(r"@?every (.+)|rate ?\( ?(.+?) ?\)", text):
        text = match[1] or match[2]
        if match[1] in _UNITS:
            text = f"1 {text}"
    elif match := _ISO.fullmatch(text):
        text = match[1] + (match[2] or "")
    units, seconds, position = set(), 0.0, 0
    while match := _TERM.match(text, position):
        unit = _UNITS.get(match[2])
        if unit is None or unit in units:
            return None
        units.add(unit)
        seconds, position = seconds + float(match[1]) * unit, match.end()
    return round(seconds, 9) if units and position == len(text) else None
