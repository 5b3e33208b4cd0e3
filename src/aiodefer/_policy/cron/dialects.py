"""How the systems that write cron expressions differ."""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from aiodefer._errors import CronError

from .fields import WEEKDAY, Field

DialectName: TypeAlias = Literal["unix", "quartz", "spring", "aws"]


class Fields(NamedTuple):
    minute: str
    hour: str
    day: str
    month: str
    weekday: str
    second: str = "0"
    year: str = "*"


@dataclass(frozen=True)
class Dialect:
    name: DialectName
    title: str
    layouts: tuple[str, ...]  # The names of its fields in order, for each number of them.
    shape: str  # The same, for a message.
    weekday: Field
    has_macros: bool = False
    needs_question_mark: bool = False  # In one of the two day fields, and only one.
    has_bare_steps: bool = False  # `/5` is `*/5`.

    def name_fields(self, words: list[str]) -> Fields:
        if self.has_bare_steps:
            words = [re.sub(r"(^|,)/", r"\1*/", word) for word in words]
        for layout in self.layouts:
            if len(names := layout.split()) == len(words):
                return Fields(**dict(zip(names, words, strict=True)))
        count = len(self.layouts[0].split())
        raise CronError(f"it needs {count} fields, but has {len(words)}; write {self.shape}")


_FIVE = "minute hour day month weekday"
_IN_WORDS = "minute, hour, day-of-month, month and day-of-week"
_FROM_ONE = replace(WEEKDAY, low=1, advice=WEEKDAY.advice.replace("0-7", "1-7"))

UNIX = Dialect(
    "unix",
    "Unix",
    (_FIVE, f"second {_FIVE}"),
    f"{_IN_WORDS}, as in '30 2 * * *', with an optional seconds field in front",
    WEEKDAY,
    has_macros=True,
)
QUARTZ = Dialect(
    "quartz",
    "Quartz",
    (f"second {_FIVE}", f"second {_FIVE} year"),
    f"second, {_IN_WORDS}, as in '0 30 2 * * ?', with an optional year after them",
    _FROM_ONE,
    needs_question_mark=True,
    has_bare_steps=True,
)
SPRING = Dialect(
    "spring",
    "Spring",
    (f"second {_FIVE}",),
    f"second, {_IN_WORDS}, as in '0 30 2 * * *'",
    replace(WEEKDAY, star_from=1),
    has_macros=True,
)
AWS = Dialect(
    "aws",
    "AWS",
    (f"{_FIVE} year",),
    f"{_IN_WORDS}, and then the year, as in '30 2 * * ? *'",
    _FROM_ONE,
    needs_question_mark=True,
)

DIALECTS = {dialect.name: dialect for dialect in (UNIX, QUARTZ, SPRING, AWS)}
