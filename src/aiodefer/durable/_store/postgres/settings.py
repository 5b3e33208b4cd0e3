"""How each transaction of ours begins. A setting lasts for one, since a pooler shares sessions."""

from aiodefer.durable._store.base import PATIENCE

BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
# A thread cannot be cancelled, so the server must end whatever takes too long. That includes a
# frozen worker's transaction, whose locks would otherwise stay.
_ALWAYS = {
    "lock_timeout": f"{PATIENCE:g}s",
    "statement_timeout": f"{4 * PATIENCE:g}s",
    "idle_in_transaction_session_timeout": f"{2 * PATIENCE:g}s",
    "jit": "off",
}
# A queue goes from empty to huge faster than its statistics do, so leave the planner no choice.
_BY_INDEX = {"enable_seqscan": "off", "enable_bitmapscan": "off"}
# The planner has no statistics on our indexes' expressions, and would sort a whole task for a page.
_IN_ORDER = {"enable_sort": "off"}
# Every other value already waits for the disk, and some for more than `on` does.
_FLUSH = """CASE current_setting('synchronous_commit')
    WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""


class Settings:
    """For each kind of transaction, the one statement that makes its settings."""

    def __init__(self, schema: str | None) -> None:
        always = _ALWAYS if schema is None else {**_ALWAYS, "search_path": f'"{schema}"'}
        self.for_migrating = _to_select(always)
        self.for_writing = _to_select(always | _BY_INDEX)
        self.for_reading = _to_select(always | _BY_INDEX | _IN_ORDER)


def _to_select(settings: dict[str, str]) -> str:
    calls = (f"set_config('{name}', '{value}', true)" for name, value in settings.items())
    return f"SELECT {', '.join(calls)}, {_FLUSH}"
