"""What the buttons do, and the question that comes before a change that is large or final."""

import hashlib
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import TypeAlias, cast, get_args

import anyio
from starlette.exceptions import HTTPException

from aiodefer._log import logger

from ._pages import Asking, Context
from ._query import STATES, Query
from ._scans import in_steps, without
from ._source import MAX_CHECKED, Action

ACTIONS = (*get_args(Action), "pause-all", "resume-all")
# What was done, how many jobs that changed, and how many it chose but had to leave.
News: TypeAlias = tuple[str, int, int]

_QUESTIONS_KEPT = 8
_DOUBLE_CLICK = 5  # In seconds.


class UnconfirmedError(Exception):
    """The change would do something that the operator has not agreed to. Nothing was done."""


@dataclass
class _Press:
    """One press of a button, which a double click sends twice."""

    lock: anyio.Lock = field(default_factory=anyio.Lock)
    news: News | None = None
    ended_at: float = -inf


class Changes:
    """Asks the questions of one dashboard, and carries out its changes."""

    def __init__(self) -> None:
        self._counted: dict[str, Sequence[int]] = {}  # The ids of the latest questions, by digest.
        self._presses: dict[str, _Press] = {}

    async def ask(self, asking: Asking) -> Context:
        """Gather the data of the question, whose form names the jobs that were counted."""
        source, query = asking.source, asking.query
        action, wanted = query.choice("do", (*get_args(Action), "resume-all")), query.selection()
        action, ids = action or "cancel", array("q")
        if action != "resume-all":
            ids.extend(await source.matches(cast(Action, action), wanted))
        digest = hashlib.sha256(ids).hexdigest()
        self._counted = dict([*self._counted.items(), (digest, ids)][-_QUESTIONS_KEPT:])
        too_late, has_unchecked = await _count_too_late(asking, action)
        job = None if wanted.id is None else await source.job(asking.visit, wanted.id)
        return {
            "action": action,
            "wanted": wanted._asdict(),
            "count": len(ids),
            "up_to": max([max(some) async for some in in_steps(ids)], default=0),
            "digest": digest,
            "job": job,
            "is_parent": job and source.id == "store" and await source.children(job, 1),
            "now": await source.now(),
            "count_before": query.number("count"),
            "too_late": too_late,
            "checked": MAX_CHECKED if has_unchecked else None,
        }

    async def carry_out_once(self, asking: Asking, press_id: str) -> News:
        """Make a change. If the same press comes again at once, it gets the same answer."""
        recently = time.monotonic() - _DOUBLE_CLICK
        self._presses = {
            id: press
            for id, press in self._presses.items()
            if press.lock.locked() or (id == press_id and press.ended_at > recently)
        }
        press = self._presses.setdefault(press_id, _Press())
        async with press.lock:
            if press.news is None:
                press.news = await self._carry_out(asking)
                press.ended_at = time.monotonic()
            return press.news

    async def _carry_out(self, asking: Asking) -> News:
        source, query = asking.source, asking.query
        action, wanted = query.choice("do", ACTIONS), query.selection()
        if action is None:
            raise HTTPException(400, "This address does not say what to do.")
        if action.endswith("-all") and (wanted.name is None) != (source.id == "memory"):
            raise HTTPException(400, "A store pauses one task, and a Scheduler all of them.")
        if not query.number("warned") and any(await _count_too_late(asking, action)):
            raise UnconfirmedError
        try:
            if action.endswith("-all"):
                await source.set_paused(wanted.name, is_paused=action == "pause-all")
                changed = chosen = 1
            else:
                action = cast(Action, action)
                ids = await source.matches(action, wanted)
                if (shown_state := query.choice("was", STATES)) is not None:
                    wanted = wanted._replace(state=shown_state)
                    if ids and not await source.matches(action, wanted):
                        raise UnconfirmedError
                must_ask = action == "cancel" or (action == "run" and wanted.id is None)
                if must_ask or query.text("digest"):
                    ids = await _confirmed(ids, query, self._counted)
                changed, chosen = await source.change(action, ids, wanted), len(ids)
        finally:
            source.scans.forget()
        done = "delete" if (action, wanted.state) == ("cancel", "failed") else action
        given = {name: value for name, value in wanted._asdict().items() if value is not None}
        logger.info(
            "The dashboard did %s for %r in %s: %d changed", done, given, source.label, changed
        )
        return done, changed, chosen - changed


async def _count_too_late(asking: Asking, action: str) -> tuple[int, bool]:
    if action not in ("resume", "resume-all"):
        return 0, False
    return await asking.source.count_too_late(
        asking.query.selection(), is_paused=action == "resume"
    )


async def _confirmed(
    ids: Sequence[int], query: Query, counted: dict[str, Sequence[int]]
) -> Sequence[int]:
    """Leave out the jobs that were added after the question, and raise if any other is new to it.

    A process that did not ask the question has only its digest, so there the jobs must be the same.
    """
    up_to, digest, kept = query.number("up_to"), query.text("digest"), array("q")
    if up_to is None or digest is None:
        raise UnconfirmedError
    async for some in in_steps(ids):
        kept.extend(id for id in some if id <= up_to)
    if hashlib.sha256(kept).hexdigest() != digest and await without(kept, counted.get(digest, ())):
        raise UnconfirmedError
    return kept
