"""Turning a page's data into HTML, in which whatever users wrote stays text."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar, TypeVarTuple
from urllib.parse import urlencode

import anyio
import anyio.to_thread
import jinja2
from markupsafe import Markup

from aiodefer._checks import printable
from aiodefer._policy.timescales import END_OF_TIME, SECOND, Micros, to_datetime, to_micros

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_PASSWORDS = (
    re.compile(r"(://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)"),
    re.compile(r"""(?i)(passw(?:or)?d\\?["']?\s?[:=]\s?\\?(["']))(?:\\.|(?!\2).)+"""),
    re.compile(r"""(?i)(passw(?:or)?d=)[^\s&"'\\,)]+"""),
)
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))


async def in_thread(function: Callable[[*Ts], T], *args: *Ts) -> T:
    """Call `function` in a thread, even if all the service's own threads are taken."""
    return await anyio.to_thread.run_sync(function, *args, limiter=anyio.CapacityLimiter(1))


def link(page: str, query: Mapping[str, object] | None = None, /, **more: object) -> str:
    """The address of a page. It is relative, so that any prefix suits it."""
    given = {name: each for name, each in {**(query or {}), **more}.items() if each is not None}
    return (page or "./") + (f"?{urlencode(given, errors='backslashreplace')}" if given else "")


def render(template: str, context: Mapping[str, object]) -> str:
    return _environment.get_template(f"{template}.html").render(context)


def _to_visible(value: object) -> object:
    """Mask passwords, and spell out control characters, which could hide or reorder text."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    text = _mask(value)
    if text.replace("\n", "").isprintable():
        return text
    return re.sub(r"[^\n\t]+", lambda part: printable(part[0]), text)


def _mask(text: str) -> str:
    if "://" in text or "passw" in text.lower():
        for pattern in _PASSWORDS:
            text = pattern.sub(r"\1***", text)
    return text


def clip(value: object, length: int) -> str:
    text = _mask(str(value)[: length + 1000])  # First, or the cut could spoil the pattern.
    return text if len(text) <= length else text[: length - 1] + "…"


def _clip_middle(text: str, length: int) -> str:
    """Shorten a text and keep both its ends, since keys differ and tracebacks conclude there."""
    text, half = _mask(text), length // 2
    return text if len(text) <= length else f"{text[:half]}…{text[-half:]}"


def _counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def _length_of(length: Micros) -> str:
    seconds = abs(length) / SECOND
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    (unit, size), *smaller = [each for each in _UNITS if each[1] <= seconds]
    whole, rest = divmod(int(seconds), size)
    if whole < 10 and smaller and rest >= smaller[0][1]:
        return f"{whole} {unit} {rest // smaller[0][1]} {smaller[0][0]}"
    return f"{whole:,} {unit}"


def _instant(time: Micros) -> str:
    return to_datetime(time).isoformat(timespec="seconds").replace("+00:00", "Z")


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("aiodefer.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_to_visible,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters.update(
    clip=clip,
    clip_middle=_clip_middle,
    number="{:,}".format,
    length_of=_length_of,
    counted=_counted,
    instant=_instant,
    micros=to_micros,
)
_environment.globals["end_of_time"] = END_OF_TIME
