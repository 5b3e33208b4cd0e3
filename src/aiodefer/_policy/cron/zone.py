"""Finding the time zone that a user means, and writing one down for a store."""

import difflib
import re
import zoneinfo
from datetime import UTC, datetime, timedelta, timezone, tzinfo

from aiodefer._checks import show
from aiodefer._errors import CronError

_EXAMPLE = "pass an IANA name such as 'Europe/Berlin', or a tzinfo"

# Abbreviations that people pass for a zone, and where they are most used.
_ABBREVIATIONS = {
    "PT PST PDT": "America/Los_Angeles",
    "MT MST MDT": "America/Denver America/Phoenix",
    "CT CDT": "America/Chicago",
    "CST": "America/Chicago Asia/Shanghai",
    "ET EST EDT": "America/New_York",
    "BST": "Europe/London Asia/Dhaka",
    "CEST": "Europe/Berlin",
    "IST": "Asia/Kolkata Asia/Jerusalem Europe/Dublin",
    "JST": "Asia/Tokyo",
    "AEST AEDT": "Australia/Sydney Australia/Brisbane",
}


def to_zone(tz: object) -> tzinfo:
    if isinstance(tz, str):
        return _look_up(tz.strip())
    if not isinstance(tz, tzinfo):
        raise CronError(f"tz must be a time zone, not {show(tz)}; {_EXAMPLE}")
    try:
        offset = datetime(2000, 1, 1, tzinfo=UTC).astimezone(tz).utcoffset()
        tz.utcoffset(None)
    except Exception as error:
        raise CronError(f"tz {show(tz)} cannot convert a time from UTC; {_EXAMPLE}") from error
    if offset is None or offset.microseconds:
        raise CronError(f"tz {show(tz)} must be a whole number of seconds from UTC; {_EXAMPLE}")
    return tz


def dump_zone(zone: tzinfo) -> str | float:
    """Its name, or its fixed offset in seconds."""
    if isinstance(zone, timezone):
        return zone.utcoffset(None).total_seconds() or "UTC"
    if isinstance(zone, zoneinfo.ZoneInfo) and zone.key:
        return zone.key
    raise TypeError(
        f"the time zone {show(zone)} cannot be stored, because other workers could not look it "
        "up; pass an IANA name such as 'Europe/Berlin', a ZoneInfo or a datetime.timezone"
    )


def show_zone(zone: tzinfo) -> str:
    """As an argument that reads back."""
    name = "UTC" if zone is UTC else zone.key if isinstance(zone, zoneinfo.ZoneInfo) else None
    return repr(name or zone)


def load_zone(stored: str | float) -> tzinfo:
    return to_zone(stored) if isinstance(stored, str) else timezone(timedelta(seconds=stored))


def _look_up(name: str) -> tzinfo:
    if name.upper() == "UTC":
        return UTC  # Slim containers have no zone database.
    try:
        return zoneinfo.ZoneInfo(name)
    except Exception:
        # The name serves as a path and as a module's name, and can fail in the ways of both.
        raise CronError(f"tz {show(name)} is not a known time zone; {_remedy(name)}") from None


def _remedy(name: str) -> str:
    # 'Etc/GMT+2' is the closest name to 'GMT+2', but lies two hours *behind* UTC.
    if re.fullmatch(r"(UTC|GMT)? ?[+-][0-9:]+", name, re.IGNORECASE):
        return f"for a fixed offset use timezone(timedelta(hours=...)), or else {_EXAMPLE}"
    zones = sorted(zoneinfo.available_timezones())
    if not zones:
        return "this system has no time zone database, so install the tzdata package"
    for abbreviations, examples in _ABBREVIATIONS.items():
        if name.upper() in abbreviations.split():
            listed = " or ".join(map(repr, examples.split()))
            return f"that is an abbreviation, so pass the IANA name of your place, such as {listed}"
    meant = _zones_meant(name[:100].lower().replace(" ", "_"), zones)
    return f"did you mean {meant[0]!r}?" if len(meant) == 1 else _EXAMPLE


def _zones_meant(name: str, zones: list[str]) -> list[str]:
    """The zones of which `name` is another spelling. A wrong guess is worse than none."""
    spellings = {zone.lower(): zone for zone in zones}
    if name in spellings:
        return [spellings[name]]
    region, _, city = name.rpartition("/")
    meant = []
    for spelling, zone in spellings.items():
        its_region, _, its_city = spelling.rpartition("/")
        if region:
            # Each part alone, or a shared region would make 'Mumbai' look like 'Dubai'.
            is_meant = _is_close(region, its_region, 0.75) and _is_close(city, its_city, 0.85)
        else:
            is_meant = city == its_city
        if is_meant and its_region != "etc":  # There, a near miss is another offset.
            meant.append(zone)
    return meant


def _is_close(typed: str, known: str, likeness: float) -> bool:
    return bool(difflib.get_close_matches(typed, [known], cutoff=likeness))
