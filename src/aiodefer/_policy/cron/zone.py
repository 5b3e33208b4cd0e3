"""Finding the time zone that a user means, and writing one down for a store."""

import difflib
import re
import zoneinfo
from datetime import UTC, datetime, timedelta, timezone, tzinfo

from aiodefer._checks import show
from aiodefer._errors import CronError

_EXAMPLE = "pass an IANA name such as 'Europe/Berlin', or a tzinfo"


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
    # Among abbreviations a near miss is no guide: 'CEST' is not a misspelling of 'EST'.
    zones = [zone for zone in zones if not zone.isupper() or zone == name.upper()]
    spellings = {zone.rpartition("/")[2].lower(): zone for zone in zones}
    spellings |= {zone.lower(): zone for zone in zones}
    close = difflib.get_close_matches(name[:100].lower(), spellings, n=1, cutoff=0.8)
    return f"did you mean {spellings[close[0]]!r}?" if close else _EXAMPLE
