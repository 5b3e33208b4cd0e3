"""The arguments of a job in memory, as text. This runs on the loop, and one may be a whole file."""

from collections.abc import Iterable, Iterator, Sequence

from ._text import clip

_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", dict: "{}"}
_MAX_DEPTH = 8


def show_arguments(args: Sequence[object], between: str, length: int) -> str:
    """Format arguments, stopping soon after `length`. Only a custom `repr` can cost more."""
    text = ""
    for piece in _joined((_pieces(each, length, _MAX_DEPTH) for each in args), between):
        if len(text) > length:
            return text + "…"
        text += piece
    return text


def _joined(items: Iterable[Iterable[str]], between: str) -> Iterator[str]:
    for index, pieces in enumerate(items):
        yield between if index else ""
        yield from pieces


def _pieces(value: object, length: int, depth: int) -> Iterator[str]:
    try:
        if type(value) is str:
            yield repr(clip(value, length))
        elif type(value) is bytes or type(value) is bytearray:
            yield clip(repr(value[: length + 1000]), length)
        elif not (isinstance(value, list | tuple | set | dict) and type(value) in _BRACKETS):
            yield clip(repr(value), length)
        elif not value or not depth:
            yield "…" if value else repr(value)
        else:
            items: Iterable[Iterable[str]] = (_pieces(each, length, depth - 1) for each in value)
            if isinstance(value, dict):
                items = (
                    _joined((_pieces(each, length, depth - 1) for each in pair), ": ")
                    for pair in value.items()
                )
            brackets = _BRACKETS[type(value)]
            yield brackets[0]
            yield from _joined(items, ", ")
            yield ",)" if type(value) is tuple and len(value) == 1 else brackets[1]
    except Exception:  # Its `repr` has failed, or a thread has changed it meanwhile.
        yield f"<{type(value).__name__}>"
