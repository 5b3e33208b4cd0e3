"""`status_of` and its twin in SQL agree about any row."""

from contextlib import closing

from hypothesis import given, settings
from hypothesis import strategies as st

from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.status import Status, status_of
from aiodefer.durable._store.sql import STATUS
from aiodefer.durable._store.url import to_store_factory

NOW = 1000
times = st.sampled_from([NOW - 1, NOW, NOW + 1])
rows = st.builds(
    # Given the class itself, Hypothesis would draw every other column too.
    lambda **drawn: Row(0, "task", None, "[]", token=1, **drawn),
    state=st.sampled_from(["pending"] * 5 + ["running", "failed", "cancelled", "finished", "odd"]),
    due_at=times,
    visible_at=st.none() | times,
    attempts=st.integers(0, 2),
    lapses=st.integers(0, 1),
    series=st.sampled_from([None, "{}"]),
    budget=st.sampled_from([None, "waitlist"]),
    is_paused=st.booleans(),
    run_now_at=st.none() | times,
)


def test_the_database_gives_each_row_the_status_that_the_rule_does(db):
    seen = set()

    @settings(max_examples=12)
    @given(st.lists(rows, min_size=40, max_size=40))
    def check(some):
        with store.transaction() as statements:
            statements.query("DELETE FROM aiodefer_jobs")
            statements.write([row._replace(id=id) for id, row in enumerate(some)])
            by_sql = dict(statements.query(f"SELECT id, {STATUS} FROM aiodefer_jobs", now=NOW))
            assert by_sql == {row.id: status_of(row, NOW) for row in statements.select("true")()}
        seen.update(by_sql.values())

    with closing(to_store_factory(db.url)()) as store:
        check()
    assert seen == set(Status)
