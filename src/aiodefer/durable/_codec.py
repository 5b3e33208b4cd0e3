"""Arguments as JSON, and back again as the types that the task's annotations name."""

import builtins
import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter, ValidationError

from aiodefer._callbacks import name_of
from aiodefer._checks import show

from ._mismatch import why_changed
from ._rules.payloads import Arguments, add_header, plain_arguments, split_header
from ._unset import with_needed_fields_set

MAX_PAYLOAD = 1024 * 1024

_CONFIG = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
_SIGNAL = TypeAdapter[Any](Any, config=ConfigDict(**_CONFIG, ser_json_inf_nan="constants"))

_ANNOTATE_RESULT = {
    "task": "annotate the task with the type that it returns",
    "step": "pass a function with a return annotation, or wrap this one in a `def` that has one",
}
_ANNOTATE_PARAMETER = (
    "annotate the parameter with the value's type, or pass a value of the annotated type"
)


NO_KEYWORDS: Mapping[str, Any] = MappingProxyType({})


class _Shape(NamedTuple):
    """How a function is called: with so many positional arguments, and then these keywords."""

    positional: int
    keywords: tuple[str, ...]


class Codec:
    """Stores and restores the arguments and the result of one function.

    Annotations are resolved at first use, so they can name a class that is defined further down.

    Args:
        name: The task's name, for messages.
        what: Whether the function is a task's or a step's, for messages about its result.
        scope: The local names where the task was declared, which a string annotation may use.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], scope: Mapping[str, Any], what: str = "task"
    ) -> None:
        self._name = name
        self._what = what
        self._function = function
        self._signature = _signature_of(function)
        self._globals = _globals_of(function)
        mentioned = re.findall(r"\w+", str(self._signature)) if scope else ()
        self._locals = {word: scope[word] for word in mentioned if word in scope}
        self._adapters: dict[_Shape, TypeAdapter[tuple[Any, ...]]] = {}
        self._result_adapter: TypeAdapter[tuple[Any, ...]] | None = None
        self._usual: TypeAdapter[tuple[Any, ...]] | None = None  # The last that fitted.

    def encode(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] = NO_KEYWORDS) -> str:
        shape = _Shape(len(args), tuple(kwargs))
        adapter, values = self._adapter(shape), (*args, *kwargs.values())
        try:
            payload, restored = _round_trip(adapter, values)
        except ValueError as error:  # pydantic's errors of both directions.
            raise TypeError(
                f"the arguments {show(values)} do not fit task {self._name!r}: "
                f"{self._describe(error, shape)}; pass what its annotations name, "
                f"in types that pydantic can write as JSON{self._decorator_hint()}"
            ) from None
        _check_size(payload, f"the arguments for task {self._name!r} take", "pass")
        for index, (given, returned) in enumerate(zip(values, restored, strict=True)):
            if given != returned:
                raise TypeError(
                    f"argument {self._parameters(shape)[index].name!r} of task "
                    f"{self._name!r} is {show(given)}, but would come back from JSON as "
                    f"{show(returned)}; {why_changed(given, returned) or _ANNOTATE_PARAMETER}"
                )
        return add_header(shape.keywords, payload.decode()) if kwargs else payload.decode()

    def decode(self, payload: str) -> Arguments:
        keywords, values = split_header(payload)
        if self._usual is not None and not keywords:
            try:  # To count the arguments is to parse them twice.
                return Arguments(self._usual.validator.validate_json(values), {})
            except ValueError:
                pass
        shape = _Shape(len(plain_arguments(payload).args), keywords)
        try:
            restored = self._adapter(shape).validate_json(values)
        except ValueError as error:
            raise TypeError(
                f"the stored arguments do not fit task {self._name!r}: "
                f"{self._describe(error, shape)}; make its annotations accept them, "
                "then retry the job"
            ) from None
        if not keywords:
            self._usual = self._adapter(shape)
        return Arguments.of(restored, keywords)

    def encode_result(self, value: object) -> str:
        """A task's result as JSON. Raises, with any exception, if it would not come back equal."""
        try:
            payload, (restored,) = _round_trip(self._adapter_of_result(), (value,))
        except ValueError as error:
            raise TypeError(
                f"{show(value)} does not fit the {self._what}'s return annotation, or pydantic "
                f"cannot write it as JSON: {first_problem(error)}"
            ) from None
        _check_size(payload, "it takes", "return")
        if restored != value:
            raise TypeError(
                f"{show(value)} would come back from JSON as {show(restored)}; "
                f"{why_changed(value, restored) or _ANNOTATE_RESULT[self._what]}"
            )
        return payload[1:-1].decode()

    def decode_result(self, payload: str) -> Any:
        try:
            return self._adapter_of_result().validate_json(f"[{payload}]")[0]
        except ValueError as error:
            remedy = ", or read it with history()" if self._what == "task" else ""
            raise TypeError(
                f"the stored result does not fit {self._what} {self._name!r}: "
                f"{first_problem(error)}; make its return annotation accept it{remedy}"
            ) from None

    def _adapter_of_result(self) -> TypeAdapter[tuple[Any, ...]]:
        if self._result_adapter is None:
            # A step's codec is used at once, so no name can have been defined since.
            signature = self._signature if self._what == "step" else _signature_of(self._function)
            kind = self._resolve(signature.return_annotation, "the result")
            self._result_adapter = self._build_adapter((kind,), "returns")
        return self._result_adapter

    def _adapter(self, shape: _Shape) -> TypeAdapter[tuple[Any, ...]]:
        if (adapter := self._adapters.get(shape)) is None:
            self._signature = _signature_of(self._function)  # More of its names exist by now.
            kinds = tuple(
                self._resolve(each.annotation, f"parameter {each.name!r}")
                for each in self._parameters(shape)
            )
            adapter = self._adapters[shape] = self._build_adapter(kinds, "takes")
        return adapter

    def _build_adapter(self, kinds: tuple[Any, ...], verb: str) -> TypeAdapter[tuple[Any, ...]]:
        try:
            return adapter_of_value(kinds[0]) if verb == "returns" else _new_adapter(kinds)
        except Exception as error:
            hint = self._decorator_hint() if verb == "takes" else ""
            raise TypeError(
                f"{self._what} {self._name!r} {verb} {show(kinds)}, which pydantic cannot store as "
                f"JSON; use plain types, dataclasses or models, or pass an id{hint}"
            ) from error

    def _parameters(self, shape: _Shape) -> list[inspect.Parameter]:
        """The parameter that takes each argument of a call."""
        count, keywords = shape
        positions = {keyword: index for index, keyword in enumerate(keywords, count)}
        try:
            bound = self._signature.bind(*range(count), **positions)
        except TypeError as error:
            named = f" and the keyword(s) {', '.join(map(repr, keywords))}" if keywords else ""
            raise TypeError(
                f"task {self._name!r} cannot be called with {count} positional argument(s){named}: "
                f"{error}; its signature is {self._signature}{self._decorator_hint()}"
            ) from None
        takers: dict[int, inspect.Parameter] = {}
        for name, taken in bound.arguments.items():
            parameter = self._signature.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                taken = taken.values()
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                taken = [taken]
            takers |= dict.fromkeys(taken, parameter)
        return [takers[index] for index in range(len(takers))]

    def _decorator_hint(self) -> str:
        """A hint for errors about a task under `functools.wraps`, which has the inner signature."""
        if not hasattr(wrapper := self._function, "__wrapped__"):
            return ""
        name = (
            wrapper.__code__.co_qualname if inspect.isfunction(wrapper) else name_of(type(wrapper))
        )
        return (
            f". If its decorator {name.rsplit('.<locals>.', 1)[0]} supplies an argument, register "
            "a plain function that takes only the stored arguments and calls the decorated one"
        )

    def _resolve(self, annotation: object, what: str) -> Any:
        if annotation is inspect.Parameter.empty:
            return Any
        # One at a time: the others may name things that are imported only for type checkers.
        holder = SimpleNamespace(__annotations__={"it": annotation})
        try:
            hints = typing.get_type_hints(holder, self._globals, self._locals, include_extras=True)
        except Exception as error:
            raise TypeError(
                f"the annotation {show(annotation)} of {what} of "
                f"{self._what} {self._name!r} cannot be resolved: {error}; import it at the top "
                "of the module, outside `if TYPE_CHECKING`"
            ) from None
        return hints["it"]

    def _describe(self, error: ValueError, shape: _Shape) -> str:
        if not isinstance(error, ValidationError):
            return str(error)
        problem = error.errors()[0]
        match problem["loc"]:
            case (int(index), *inside):
                path = ".".join(map(str, [self._parameters(shape)[index].name, *inside]))
                return f"{path}: {problem['msg']}"
        return problem["msg"]


def _new_adapter(kinds: tuple[Any, ...]) -> TypeAdapter[tuple[Any, ...]]:
    return TypeAdapter(tuple[kinds], config=_CONFIG)  # type: ignore[valid-type]


@functools.lru_cache(maxsize=1024)
def _shared_adapter(kind: Any, spelling: str) -> TypeAdapter[tuple[Any, ...]]:
    """The spelling counts, since `A | B` equals `B | A`, and pydantic tries them in order."""
    return _new_adapter((kind,))


def adapter_of_value(kind: Any) -> TypeAdapter[tuple[Any, ...]]:
    """The adapter for a list of one such value. Each call of a step needs one, so it is shared."""
    try:
        hash(kind)
    except TypeError:  # `Annotated` can hold anything.
        return _new_adapter((kind,))
    return _shared_adapter(kind, repr(kind))


def encode_signal(value: object) -> str:
    """A signal's value as JSON. Only its receiver knows the type to restore it to."""
    try:
        payload = _SIGNAL.dump_json(value, by_alias=True)
        _SIGNAL.validate_json(payload)
    except ValueError as error:
        raise TypeError(
            f"the signal's value {show(value)} cannot be stored: {first_problem(error)}; pass what "
            "pydantic can write as JSON"
        ) from None
    _check_size(payload, "the signal's value takes", "send")
    return payload.decode()


def _check_size(payload: bytes, what_takes: str, verb: str) -> None:
    if len(payload) > MAX_PAYLOAD:
        raise ValueError(
            f"{what_takes} {len(payload):,} bytes as JSON, and the limit is 1 MiB; store the data "
            f"elsewhere and {verb} its id"
        )


def first_problem(error: ValueError) -> str:
    return error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)


def _round_trip(
    adapter: TypeAdapter[tuple[Any, ...]], args: tuple[Any, ...]
) -> tuple[bytes, tuple[Any, ...]]:
    """The JSON of `args`, and what it restores. Models keep their unset fields, where they can."""
    valid = adapter.validate_python(args)
    dump = functools.partial(adapter.dump_json, by_alias=True, round_trip=True, warnings=False)
    payload = dump(valid)
    if b"{" in payload:  # Or else there is no model in it.
        with suppress(Exception):  # A serializer or a union may need every field.
            sparse = dump(with_needed_fields_set(valid), exclude_unset=True)
            if sparse != payload and (restored := adapter.validate_json(sparse)) == args:
                return sparse, restored
    return payload, adapter.validate_json(payload) if len(payload) <= MAX_PAYLOAD else args


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # Annotations are evaluated when they are first read, and may name what is not yet defined.
        options["annotation_format"] = Format.FORWARDREF
    try:
        return inspect.signature(function, **options)
    except ValueError:  # Some built-ins, such as `time.time`, tell none.
        return inspect.signature(lambda *args, **kwargs: None)


def _globals_of(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _globals_of(function.func)
    if hasattr(function, "__globals__"):
        return typing.cast("dict[str, Any]", function.__globals__)
    return vars(inspect.getmodule(function) or builtins)  # A class, or an object with __call__.
