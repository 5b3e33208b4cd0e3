"""The service's tests. They need no server and no mail, and never wait."""

from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest
from fastapi.testclient import TestClient

from aiodefer.testing import ManualClock, capture, override

from .main import create_app
from .resources import Resources, open_resources


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.setenv("SAAS_DATABASE_URL", f"sqlite+aiosqlite:///{tmp_path}/saas.db")
    monkeypatch.setenv("SAAS_ADMIN_PASSWORD", "secret")
    return create_app()


def test_signing_up_defers_two_mails_and_a_trial(app):
    with capture(app.state.jobs) as calls, TestClient(app) as client:
        client.post("/accounts", json={"email": "ann@example.com"})
    assert [(call.when, call.name, call.args) for call in calls] == [
        (0, "mail", (1, "Welcome")),
        (timedelta(days=1), "mail", (1, "Some tips")),
        (0, "trial", (1,)),
    ]


@pytest.fixture
def clock():
    return ManualClock(datetime(2030, 3, 1, tzinfo=UTC))


@pytest.fixture
def inbox():
    return []


@pytest.fixture
def client(app, clock, inbox):
    """A client of the running service, where Ann has just signed up."""

    async def send_mail(address, text):
        inbox.append(text)

    async def render(note):
        await clock.sleep(10)
        return note.text

    @asynccontextmanager
    async def fakes():
        async with open_resources() as real:
            yield Resources(real.database, send_mail, render)

    with (
        override(app.state.scheduler, clock=clock),
        override(app.state.jobs, clock=clock, worker=True, lifespan=fakes),
        TestClient(app) as client,
    ):
        client.post("/accounts", json={"email": "ann@example.com"})
        client.portal.call(clock.advance, 0)
        yield client


@pytest.fixture
def advance(client, clock):
    """Moves the clock, on the loop where the client runs the app."""
    return lambda **duration: client.portal.call(clock.advance, timedelta(**duration))


def test_an_unpaid_trial_ends_after_two_weeks(client, advance, inbox):
    advance(days=13)
    assert client.get("/accounts/1").json()["plan"] == "trial"
    advance(days=1)
    assert client.get("/accounts/1").json()["plan"] == "free"
    assert inbox == ["Welcome", "Some tips", "You are now on the free plan"]
    assert client.post("/accounts/1/payment", json={"plan": "pro"}).status_code == 409


def test_a_payment_ends_the_trial(client, advance, inbox):
    assert client.post("/accounts/1/payment", json={"plan": "pro"}).status_code == 204
    advance(days=30)
    assert client.get("/accounts/1").json()["plan"] == "pro"
    assert inbox == ["Welcome", "You are now on the pro plan", "Some tips"]


def test_a_note_is_saved_once_the_typing_stops(client, advance):
    for text in ("m", "mi", "milk"):
        client.put("/accounts/1/notes/shopping", json={"text": text})
        advance(seconds=1)
    assert client.get("/accounts/1/notes").json() == {}
    advance(seconds=1)
    assert client.get("/accounts/1/notes").json() == {"shopping": "milk"}


def test_an_export_shows_its_progress_to_its_owner(client, advance, inbox):
    for title in "abc":
        client.put(f"/accounts/1/notes/{title}", json={"text": title.upper()})
    advance(seconds=2)
    url = client.post("/accounts/1/exports").json()["url"]
    advance(seconds=25)
    assert client.get(url).text == '<progress value="2" max="3"></progress>'
    advance(seconds=5)
    assert client.get(url).text == "The export has ended: succeeded"
    assert inbox[-1] == "Your notes\nA\nB\nC"

    client.post("/accounts", json={"email": "bob@example.com"})
    assert client.get(url.replace("/accounts/1/", "/accounts/2/")).status_code == 404


def test_the_report_follows_the_customers_clock(client, advance, inbox):
    def subscribe(zone):
        return client.put("/accounts/1/report", json={"zone": zone})

    assert subscribe("Mars/Olympus").status_code == 422
    assert subscribe("Asia/Tokyo").json() == {"next": "2030-03-03T23:00:00Z"}
    assert subscribe("America/New_York").json() == {"next": "2030-03-04T13:00:00Z"}
    advance(days=7)
    # New York has gone over to summer time by the next Monday.
    assert subscribe("America/New_York").json() == {"next": "2030-03-11T12:00:00Z"}
    client.delete("/accounts/1/report")
    advance(days=7)
    assert inbox.count("Notes in your account: 0") == 1


def test_the_dashboard_needs_the_password(client):
    assert client.get("/jobs/").status_code == 401
    assert client.get("/jobs/", auth=("admin", "guess")).status_code == 401
    assert "trial" in client.get("/jobs/", auth=("admin", "secret")).text
