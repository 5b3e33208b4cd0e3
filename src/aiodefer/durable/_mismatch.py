"""Why a value does not come back equal from JSON."""

import dataclasses
from collections.abc import Iterable, Mapping
from datetime import datetime

from pydantic import BaseModel

from aiodefer._checks import show


def why_changed(given: object, returned: object) -> str | None:
    """The cause and its remedy, or None if a truer annotation would bring `given` back."""
    if hasattr(given, "get_secret_value"):
        return (
            f"pydantic writes a {type(given).__name__} as asterisks, and a store is no place for "
            "a secret; store an id by which the secret can be looked up"
        )
    if type(given) is not type(returned):
        return None
    if (
        isinstance(given, datetime)
        and given.utcoffset() != given.replace(fold=1 - given.fold).utcoffset()
    ):
        return (
            f"a clock change repeats or skips the hour of {given.isoformat()}, where Python finds "
            "a time unequal to itself in another zone; convert it with .astimezone(UTC)"
        )
    for part, returned_part in zip(_parts(given), _parts(returned), strict=False):
        if part != returned_part:
            return why_changed(part, returned_part)
    if isinstance(given, Mapping | set | frozenset):
        return None  # The types of its keys have changed.
    return (
        f"{show(given)} keeps its type, so look for a validator or serializer that changes it, an "
        "excluded field, a private attribute, or a class without __eq__"
    )


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, BaseModel):
        return [part for _, part in value]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()
