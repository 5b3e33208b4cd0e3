"""What only a real browser shows: the script, the layout, the policy and the cookie at work."""

import os
import re
import shutil
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, RedirectResponse
from starlette.routing import Mount

from aiodefer import Every, Retry, Scheduler
from aiodefer.dashboard import dashboard
from aiodefer.durable import DurableScheduler
from aiodefer.integrations.fastapi import lifespan

from ..durable.conftest import skip_for_want_of
from ..integrations.support import serve
from .support import HOSTILE, serving

PATIENCE = 30_000  # Only a hang takes this long.
# Without these it calls home.
FLAGS = """
    --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync
"""


@pytest.fixture(scope="module")
def browser():
    """One for the module. Its driver keeps a loop running in this thread, so no longer."""
    path = os.environ.get("AIODEFER_TEST_CHROMIUM") or shutil.which("chromium")
    if path is None:
        skip_for_want_of(
            "Chromium is not installed: apt install chromium, or set AIODEFER_TEST_CHROMIUM"
        )
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS.split())
        yield browser
        browser.close()


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def service():
    """A dashboard at /ops/jobs/, behind a proxy that takes /ops off and does not say so."""
    scheduler = Scheduler(on_error=lambda job, error: None, stop_timeout=0)
    state = SimpleNamespace(scheduler=scheduler, is_admitted=True)

    async def proxy(scope, receive, send):
        if scope["type"] == "http":
            scope = {**scope, "path": scope["path"].removeprefix("/ops")}
        await state.app(scope, receive, send)

    def show(*schedulers):
        app = dashboard(*schedulers, authorize=lambda _: state.is_admitted, read_only=False)
        state.app = Starlette(routes=[Mount("/jobs", app)], lifespan=lifespan(scheduler))

    state.show = show
    show(scheduler)
    with serving(proxy) as address:
        state.url = f"{address}/ops/jobs/"
        yield state


@pytest.fixture
def page(browser, service):
    """With timers that the test moves. It fails for any error in the script, or of the policy."""
    context = browser.new_context(timezone_id="Asia/Kolkata", locale="en-GB")
    context.set_default_timeout(PATIENCE)
    page, complaints = context.new_page(), []
    page.on("pageerror", complaints.append)
    page.on("dialog", complaints.append)
    page.on("console", lambda note: "Security" in note.text and complaints.append(note.text))
    page.on("request", lambda each: "//127.0.0.1:" in each.url or complaints.append(each.url))
    page.clock.install()
    yield page
    context.close()
    assert complaints == []


def refresh(page):
    """Only a short cut: the page's timers also run by themselves."""
    page.clock.fast_forward(3000)


def fail(text):
    raise ValueError(text)


def test_a_refresh_keeps_the_readers_place(page, service, expect):
    schedule = service.scheduler.schedule_threadsafe
    jobs = [schedule(1000 + n, print, name="mail") for n in range(40)]
    page.goto(f"{service.url}jobs")
    page.get_by_label("Tag").fill("half-typ")
    button = page.get_by_label(f"Pause: job {jobs[30].id}")
    button.focus()
    top = button.bounding_box()["y"]
    assert page.evaluate("scrollY") > 0

    jobs[0].cancel()
    jobs[1].reschedule(5000)
    newest = schedule(500, print, name="new")
    refresh(page)
    expect(page.locator("tbody tr").first).to_have_id(f"job-{newest.id}")
    expect(page.locator("tbody tr").last).to_have_id(f"job-{jobs[1].id}")
    expect(button).to_be_focused()
    assert button.bounding_box()["y"] == pytest.approx(top, abs=2)
    expect(page.get_by_label("Tag")).to_have_value("half-typ")

    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Paused 1 job.")
    assert [job for job in jobs if job.paused] == [jobs[30]]
    expect(page.get_by_label(f"Resume: job {jobs[30].id}")).to_be_in_viewport()
    expect(page).to_have_url(f"{service.url}jobs")


def test_details_stay_as_the_reader_left_them_and_a_frozen_page_stays_still(page, service, expect):
    job = service.scheduler.schedule_threadsafe(0, fail, "x", retry=Retry(5, backoff=[999]))
    page.goto(f"{service.url}job?id={job.id}")
    expect(page.locator(".attempt")).to_have_attribute("open", "")
    page.locator(".attempt summary").click()
    job.run_now()
    refresh(page)
    expect(page.locator(".attempt")).to_have_count(2)
    assert page.locator(".attempt").evaluate_all("all => all.map(each => each.open)") == [
        True,
        False,
    ]

    requests = []
    page.get_by_role("button", name="Live").click()
    page.on("request", requests.append)
    refresh(page)
    refresh(page)
    expect(page.get_by_role("button", name="Frozen")).to_be_visible()
    assert requests == []


def test_a_cancel_by_keyboard_asks_first(page, service, expect):
    job = service.scheduler.schedule_threadsafe(999, print)
    page.goto(f"{service.url}job?id={job.id}")
    for key in ("Tab", "Enter", "Tab", "Tab", "Tab", "Enter"):  # Skip, then the third button.
        page.keyboard.press(key)
    expect(page.get_by_role("link", name="Keep it")).to_be_focused()
    assert job.state == "pending"
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Cancelled 1 job.")
    assert job.state == "cancelled"


def test_times_are_in_the_readers_zone_and_the_theme_is_theirs(page, service, expect):
    job = service.scheduler.schedule_threadsafe(datetime(2099, 1, 1, 12, tzinfo=UTC), print)
    page.goto(f"{service.url}job?id={job.id}")
    expect(page.locator("dd time")).to_have_text("1 Jan 2099, 17:30:00")
    expect(page.locator("footer")).to_contain_text(re.compile("Asia/(Kolkata|Calcutta)"))

    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    assert not is_dark()


def test_hostile_and_long_text_neither_runs_nor_widens_a_phones_page(page, service, expect):
    text, schedule = HOSTILE + "x" * 900, service.scheduler.schedule_threadsafe
    failed = schedule(0, fail, text, name=text, key=text, tag=text)
    failed.future().exception()
    series = schedule(Every(999), fail, text, name=text, key=text, tag=text)
    details = f"job?id={failed.id}", f"confirm?id={series.id}"
    for address in ("", "jobs", "runs", "series", *details):
        page.goto(service.url + address)
        expect(page.locator("main")).to_contain_text(HOSTILE)
        assert page.title().endswith("aiodefer")
        for width in (360, 900):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width, address


def test_a_page_on_another_port_cannot_change_a_job_even_with_the_token(page, service, expect):
    job = service.scheduler.schedule_threadsafe(999, print)
    page.goto(f"{service.url}jobs")
    token = page.locator("[name=token]").first.input_value()
    form = HTMLResponse(
        f'<form method="post" action="{service.url}change?do=pause">'
        f'<input name="token" value="{token}"><button>Go</button></form>'
    )
    with serving(Starlette(routes=[Mount("", form)])) as other:
        page.goto(other)
        page.get_by_text("Go").click()
        expect(page.locator("main")).to_contain_text("came from another site")
    assert not job.paused


def test_an_outage_leaves_the_last_page_up_and_ends_by_itself(page, service, cluster, expect):
    jobs = DurableScheduler(cluster.url(), schema="dashboard_browser")
    jobs.schedule_blocking(999, jobs.task("mail")(lambda: None))
    service.show(jobs)
    page.goto(f"{service.url}jobs")
    alert = page.locator("#outage")
    cluster.stop()
    try:
        refresh(page)
        expect(alert).to_contain_text("The database cannot be used")
        expect(page).to_have_title("(stale) Jobs · aiodefer")
        expect(alert.locator("pre")).to_be_hidden()
        alert.get_by_text("The error").click()
        expect(alert.locator("pre")).to_contain_text("Cannot use the store")
        expect(page.locator("tbody")).to_contain_text("mail")
        page.reload()
        expect(page.locator("h1")).to_have_text("The database cannot be used")
    finally:
        cluster.start()
    refresh(page)
    expect(page.locator("tbody")).to_contain_text("mail")

    for is_admitted in (False, True):
        service.is_admitted = is_admitted
        refresh(page)
        expect(alert).to_be_visible(visible=not is_admitted)
    expect(page).to_have_title("Jobs · aiodefer")


def test_a_double_click_is_one_change(page, service, expect):
    for _ in range(3):
        service.scheduler.schedule_threadsafe(999, print, name="mail")
    page.goto(f"{service.url}confirm?name=mail&back=jobs")
    posts = []
    page.on("request", lambda each: each.method == "POST" and posts.append(each))
    page.get_by_role("button", name="Cancel 3 jobs").dblclick(delay=20)
    expect(page.get_by_role("status")).to_have_text("Cancelled 3 jobs.")
    assert len(posts) == 1


def test_a_stale_confirmation_asks_again(page, service, expect):
    other, job = [service.scheduler.schedule_threadsafe(999, print) for _ in range(2)]
    job.pause()
    page.goto(f"{service.url}confirm?state=paused")
    job.resume()
    other.pause()
    page.get_by_role("button", name="Cancel 1 job").click()
    expect(page.locator("main")).to_contain_text("The jobs have changed since you were asked")
    assert (job.state, other.state) == ("pending", "pending")


SERVER = """
import socket, uvicorn
from aiodefer import Scheduler
from aiodefer.dashboard import dashboard

scheduler = Scheduler()
scheduler.schedule_threadsafe(999, print, name="mail")
listener = socket.create_server(("127.0.0.1", 0))
print(f"127.0.0.1:{listener.getsockname()[1]}/")
app = dashboard(scheduler, authorize=lambda request: True, read_only=False)
uvicorn.Server(uvicorn.Config(app, ws="none")).run([listener])
"""


def test_a_second_server_process_refuses_the_first_ones_form(page, expect):
    with serve("-c", SERVER) as first, serve("-c", SERVER) as second:
        page.goto(f"http://127.0.0.1:{first.port}/jobs")
        page.get_by_label("Cancel: job").click()

        def balance(route):
            url = route.request.url.replace(f":{first.port}/", f":{second.port}/")
            headers = route.request.all_headers() | {"sec-fetch-site": "same-origin"}
            route.fulfill(response=route.fetch(url=url, headers=headers))

        page.route("**/change?*", balance)
        page.get_by_role("button", name="Cancel 1 job").click()
        expect(page.locator("main")).to_contain_text("came from another server process")
        for server in (first, second):
            assert "mail" in server.request("GET", "/jobs")


def test_a_page_says_that_it_is_frozen(page, service, expect):
    page.goto(f"{service.url}jobs")
    page.locator("h1").select_text()
    expect(page.locator("#live")).to_have_text("Frozen")
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator("#live")).to_have_text("Live")
    service.is_admitted = RedirectResponse("/login")
    refresh(page)
    expect(page.locator("#outage")).to_contain_text(re.compile("login.*keeps trying"))
    page.locator("#live").click()
    expect(page.locator("#outage")).to_contain_text("This page is frozen")


def test_a_refresh_keeps_an_open_attempt_and_the_focus_near_a_button_that_goes(
    page, service, expect
):
    job = service.scheduler.schedule_threadsafe(0, fail, "x", retry=Retry(5, backoff=[999]))
    page.goto(f"{service.url}job?id={job.id}")
    expect(page.locator(".attempt")).to_have_attribute("open", "")
    # With another id, it is an attempt that the server no longer lists.
    page.locator(".attempt").evaluate("attempt => attempt.id = 'older'")
    page.get_by_label("Pause: job").focus()
    job.pause()
    refresh(page)
    expect(page.get_by_label("Resume: job")).to_be_visible()
    expect(page.locator("#title .actions")).to_be_focused()
    expect(page.locator("#older pre")).to_be_visible()
