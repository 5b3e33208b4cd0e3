"""The buttons: what each does, and the question that comes before one that cannot be undone."""

from array import array
from collections.abc import Sequence
from typing import cast, get_args

from starlette.exceptions import HTTPException

from aiodefer._log import logger

from ._controls import Action, controls_of
from ._pages import Asking, Context
from ._scans import in_steps

ACTIONS = (*get_args(Action), "pause-all", "resume-all")


class UnconfirmedError(Exception):
    """More jobs match than the operator has agreed to. Nothing was done."""


async def ask_to_confirm(asking: Asking) -> Context:
    source, _, query, visit = asking
    action, wanted = query.choice("do", ("cancel", "run")) or "cancel", query.selection()
    ids = await controls_of(source).matches(wanted)
    return {
        "action": action,
        "wanted": wanted._asdict(),
        "count": len(ids),
        "up_to": max([max(some) async for some in in_steps(ids)], default=0),
        "job": None if wanted.id is None else await source.job(visit, wanted.id),
        "has_grown": query.number("count") is not None,
    }


async def carry_out(asking: Asking) -> tuple[str, int, int]:
    """Returns the action, how many jobs it changed, and how many it chose but had to leave."""
    source, _, query, _ = asking
    action, wanted = query.choice("do", ACTIONS), query.selection()
    if action is None:
        raise HTTPException(400, "This address does not say what to do.")
    try:
        if action.endswith("-all"):
            if (wanted.name is None) != (source.id == "memory"):
                raise HTTPException(400, "A store pauses one task, and a Scheduler all of them.")
            await controls_of(source).set_paused(wanted.name, is_paused=action == "pause-all")
            changed = chosen = 1
        else:
            ids = await controls_of(source).matches(wanted)
            if action == "cancel" or (action == "run" and wanted.id is None):
                ids = await _confirmed(ids, query.number("up_to"), query.number("count"))
            changed, chosen = (
                await controls_of(source).change(cast(Action, action), ids, wanted),
                len(ids),
            )
    finally:
        source.scans.forget()
    given = {name: value for name, value in wanted._asdict().items() if value is not None}
    logger.info(
        "The dashboard did %s for %r in %s: %d changed", action, given, source.label, changed
    )
    return action, changed, chosen - changed


async def _confirmed(ids: Sequence[int], up_to: int | None, count: int | None) -> Sequence[int]:
    """Jobs that were added after the question are spared. Older ones may have come to match."""
    if up_to is None or count is None:
        raise UnconfirmedError
    kept = array("q")
    async for some in in_steps(ids):
        kept.extend(id for id in some if id <= up_to)
    if len(kept) > count:
        raise UnconfirmedError
    return kept
