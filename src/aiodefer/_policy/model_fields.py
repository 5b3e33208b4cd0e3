"""A trigger as a field of a pydantic model. Its schemas are dicts, so pydantic is not imported."""

import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, get_args, get_origin


def core_schema(read: Callable[[Any], object], write: Callable[[Any], object]) -> dict[str, object]:
    return {
        "type": "function-plain",
        "function": {"type": "no-info", "function": read},
        # The one way to give a JSON schema for both directions that every pydantic 2 knows.
        "metadata": {"pydantic_js_functions": [lambda schema, handler: {"type": "string"}]},
        "serialization": {"type": "function-plain", "function": write, "when_used": "json"},
    }


def keep_setting_as_text(handler: Any) -> None:
    """Mark the field that `handler` is building as `NoDecode`, unless it is a collection.

    pydantic-settings takes the variable of any dataclass for JSON, and lets only a field opt out,
    not a type. The way to the field is private to pydantic. Should it close, the field fails with
    a `SettingsError`, and `Annotated[Cron, NoDecode]` does by hand what is done here.
    """
    with suppress(AttributeError, KeyError):
        marker = sys.modules["pydantic_settings"].NoDecode
        model = handler._generate_schema.model_type_stack.get()
        field = model.model_fields[handler.field_name]
        if marker not in field.metadata and not _has_collection(field.annotation):
            field.metadata = [*field.metadata, marker]


def _has_collection(annotation: object) -> bool:
    annotation = getattr(annotation, "__value__", annotation)  # What a type alias stands for.
    origin = get_origin(annotation)
    is_collection = isinstance(origin, type) and issubclass(origin, Collection)
    return is_collection or any(map(_has_collection, get_args(annotation)))
