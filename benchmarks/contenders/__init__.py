"""Each library behind the same few methods, so that one case can drive them all."""

from ..harness.cases import Entrant

_OTHERS = {
    *("call_later", "eager", "sleeping-task", "trio-task", "queue-workers"),
    *("aiojobs", "APScheduler", "cronsim", "PgQueuer", "Procrastinate", "DBOS"),
}


def is_ours(entrant: Entrant) -> bool:
    """Whether its figures depend on aiodefer's source."""
    return entrant.name not in _OTHERS
