"""Which unset fields of pydantic models can be left out of JSON, and so come back unset."""

import copy
import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

T = TypeVar("T")

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_CONTAINERS = (list, tuple, set, frozenset, deque)


def with_needed_fields_set(value: T) -> T:
    """`value`, or a copy in which each field that its default would not restore counts as set."""
    if not any(map(_needed_fields, _models_in(value))):
        return value
    value = copy.deepcopy(value)
    for model in list(_models_in(value)):
        model.model_fields_set.update(_needed_fields(model))
    return value


def _models_in(value: object) -> Iterator[BaseModel]:
    unvisited, seen = [value], set()
    while unvisited:
        each = unvisited.pop()
        if type(each) in _SCALARS or id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, BaseModel):
            yield each
            unvisited.extend(vars(each).values())
            unvisited.append(each.model_extra)
        elif isinstance(each, Mapping):
            unvisited.extend(each.values())
        elif isinstance(each, _CONTAINERS):
            unvisited.extend(each)
        elif dataclasses.is_dataclass(each):
            unvisited.extend(getattr(each, field.name, None) for field in dataclasses.fields(each))


def _needed_fields(model: BaseModel) -> list[str]:
    return [
        name
        for name, field in type(model).model_fields.items()
        if name not in model.model_fields_set and not _is_restored(field, vars(model).get(name))
    ]


def _is_restored(field: FieldInfo, value: object) -> bool:
    """Whether the default of `field` will be `value` in any process, at any time."""
    if get_origin(field.annotation) is Literal and len(get_args(field.annotation)) == 1:
        return False  # A tag, by which a union tells its members apart.
    if field.default_factory is None:
        return bool(field.default == value)
    # A factory of anything but a blank, such as `date.today`, may agree now and differ later.
    if not _is_blank(value):
        return False
    try:
        return bool(field.default_factory() == value)  # type: ignore[call-arg]
    except TypeError:
        return False  # It takes the model's other fields.


def _is_blank(value: object) -> bool:
    if isinstance(value, BaseModel):
        return not (value.model_fields_set or _needed_fields(value))
    return value is None or (isinstance(value, (*_CONTAINERS, dict, str, bytes)) and not value)
