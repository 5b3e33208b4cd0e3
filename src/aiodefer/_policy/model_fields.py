"""A trigger as a field of a pydantic model. Its schemas are dicts, so pydantic is not imported."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def core_schema(read: Callable[[Any], object], write: Callable[[Any], object]) -> dict[str, object]:
    return {
        "type": "function-plain",
        "function": {"type": "no-info", "function": read},
        "json_schema_input_schema": {"type": "str"},
        "serialization": {"type": "function-plain", "function": write, "when_used": "json"},
    }


def keep_setting_as_text(handler: Any) -> None:
    """Mark the field that `handler` is building as `NoDecode`.

    pydantic-settings takes the variable of any dataclass for JSON, and lets only a field opt out,
    not a type. The way to the field is private to pydantic. Should it close, the field fails with
    a `SettingsError`, and `Annotated[Cron, NoDecode]` does by hand what is done here.
    """
    with suppress(AttributeError, KeyError):
        marker = sys.modules["pydantic_settings"].NoDecode
        model = handler._generate_schema.model_type_stack.get()
        field = model.__pydantic_fields__[handler.field_name]
        if marker not in field.metadata:
            field.metadata = [*field.metadata, marker]
