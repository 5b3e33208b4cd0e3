"""A trigger as the text that a store holds.

Declarations are compared as text, by every version that shares a store. So the text of a trigger
never changes, and an option that is added later is written only where it is used.
"""

import functools
import json
from datetime import datetime

from .cron.trigger import Cron
from .every import Every
from .recurring import Recurring

# By the name of the first field.
_KINDS: dict[str, type[Recurring]] = {"every": Every, "cron": Cron}
_OPTIONS = ("jitter", "times", "until", "overlap", "missed")
_INSTANTS = ("first", "until")


def to_text(trigger: Recurring) -> str:
    fields = trigger._to_stored() | {option: getattr(trigger, option) for option in _OPTIONS}
    return json.dumps(fields, default=datetime.isoformat)


@functools.lru_cache(maxsize=256)
def from_text(text: str) -> Recurring:
    """Raises, with any exception, if the text means nothing to this version on this host."""
    fields = json.loads(text)
    for name in _INSTANTS:
        if isinstance(fields.get(name), str):
            fields[name] = datetime.fromisoformat(fields[name])
    for name, kind in _KINDS.items():
        if name in fields:
            return kind._from_stored(fields.pop(name), fields)
    raise ValueError(f"the trigger is none of the kinds {', '.join(_KINDS)}")
