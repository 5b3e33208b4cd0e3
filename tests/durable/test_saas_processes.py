"""examples/saas as it is deployed: uvicorn and `aiodefer worker`, each in its own process."""

import signal
import sys

import pytest

from ..saas_service import call, start, start_web
from .support import ROOT

pytestmark = [
    pytest.mark.existing_store(False),
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals"),
]


def test_a_worker_does_what_the_web_process_stored(db):
    driver = {"sqlite": "aiosqlite", "postgres": "psycopg"}[db.kind]
    env = {"SAAS_DATABASE_URL": db.url.replace(":", f"+{driver}:", 1), "SAAS_WORKER": "0"}
    command = "aiodefer worker examples.saas.main:create_jobs"

    with start_web(sys.executable, "examples.saas", ROOT, env) as web:
        assert call(web, "POST", "/accounts", email="ann@example.com") == {"id": 1}
        call(web, "PUT", "/accounts/1/notes/shopping", text="milk")
        call(web, "PUT", "/accounts/1/report", zone="Asia/Tokyo")
        call(web, "POST", "/accounts/1/payment", plan="pro")
        call(web, "POST", "/accounts/1/exports")
        # Its stop saves the note, if the timer has not done so yet.
        assert "Mail to" not in web.stop(signal.SIGTERM)

    with start(sys.executable, command, ROOT, env) as worker:
        for text in ("Welcome", "You are now on the pro plan", r"Your notes\\nshopping: milk"):
            worker.expect(f"Mail to 'ann@example.com': '{text}'")
        assert worker.stop(signal.SIGTERM).count("Mail to") == 3

    assert db.execute("SELECT plan FROM accounts") == [("pro",)]
    assert db.execute("SELECT name FROM aiodefer_jobs ORDER BY name") == [("mail",), ("report",)]
