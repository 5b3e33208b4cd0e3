"""Reads and checks what a request's address asks for, which anyone can edit."""

import re
from collections.abc import Collection, Mapping

from markupsafe import Markup
from starlette.exceptions import HTTPException

from aiodefer._policy.timescales import END_OF_TIME, Micros

from ._views import Cursor, Selection

STATES = ("pending", "running", "failed", "paused")
OUTCOMES = ("succeeded", "failed", "snoozed", "suspended", "interrupted", "lapsed", "expired")

_MAX_LENGTH = 1000
_NUMBER = r"-?[0-9]{1,19}"


class Query:
    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given

    def text(self, name: str) -> str | None:
        text = self._given.get(name) or None
        if text is not None and (len(text) > _MAX_LENGTH or "\0" in text):
            raise _refusal(name, f"text of at most {_MAX_LENGTH:,} characters, with no NUL")
        return text

    def choice(self, name: str, choices: Collection[str]) -> str | None:
        if (text := self.text(name)) is not None and text not in choices:
            raise _refusal(name, f"one of {', '.join(choices)}")
        return text

    def number(self, name: str) -> int | None:
        return None if (text := self.text(name)) is None else _to_number(name, text)

    def offset(self) -> int:
        return max(0, self.number("offset") or 0)

    def time(self, name: str) -> Micros | None:
        if (time := self.number(name)) is not None and not 0 <= time <= END_OF_TIME:
            raise _refusal(name, "a time in microseconds since 1970")
        return time

    def cursor(self, name: str = "after") -> Cursor | None:
        text = self.text(name)
        return None if text is None else tuple(_to_number(name, n) for n in text.split("_"))

    def selection(self) -> Selection:
        name, tag, key = map(self.text, ("name", "tag", "key"))
        return Selection(self.choice("state", STATES), name, tag, key, self.number("id"))


def as_typed(text: str) -> Markup:
    """Escape a filter's text for its box. Masking it would change the next search."""
    return Markup("".join(each if each.isalnum() else f"&#{ord(each)};" for each in text))


def _to_number(name: str, text: str) -> int:
    if not re.fullmatch(_NUMBER, text) or abs(int(text)) >= 2**63:
        raise _refusal(name, "a whole number")
    return int(text)


def _refusal(name: str, rule: str) -> HTTPException:
    return HTTPException(400, f"In this address, “{name}” must be {rule}.")
