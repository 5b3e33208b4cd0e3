"""A trigger as the text that a store holds.

Declarations are compared as text, by every version that shares a store. So the text of a trigger
never changes, and an option that is added later is written only where it is used.
"""

import functools
import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import TypeAlias

from .cron.trigger import Cron
from .every import Every
from .recurring import Recurring
from .rrule.trigger import RRule
from .wall import Calendar

# The triggers that one scheduler has declared, by task name. Those that are code are found there.
Declared: TypeAlias = Mapping[str, Recurring]
NONE_DECLARED: Declared = MappingProxyType({})

_KINDS = (Every, Cron, RRule, Calendar)


def to_text(trigger: Recurring) -> str:
    """Of the user's code it holds just the name, and `from_text` refuses it."""
    return json.dumps(trigger._to_fields())


@functools.lru_cache(maxsize=256)
def from_text(text: str) -> Recurring:
    """Raises, with any exception, if the text means nothing to this version on this host."""
    fields = json.loads(text)
    for kind in _KINDS:
        if kind._kind in fields:
            return kind._from_fields(fields)
    raise ValueError(f"the trigger is none of the kinds {', '.join(k._kind for k in _KINDS)}")
