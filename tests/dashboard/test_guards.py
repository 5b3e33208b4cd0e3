"""Who gets in, what another site or a hostile name can do, and life behind proxies and outages."""

import sqlite3
from contextlib import closing

import anyio
import pytest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.routing import Mount, Route

from aiodefer import Every, Scheduler
from aiodefer.dashboard import dashboard
from aiodefer.durable import DurableScheduler

from .support import HOSTILE, Page, Site, client_of

pytestmark = pytest.mark.anyio

in_memory = pytest.mark.parametrize("kind", ["memory"])

PAGES = ["", "jobs", "runs", "series", "workers"]
EVERYTHING = [*PAGES, "job?id=1", "confirm", "change", "style.css", "live.js", "icon.svg", "a/b"]


def anyone(request):
    return True


async def is_admin(request):
    return request.headers.get("user") == "admin"


def ask_for_password(request):
    if request.headers.get("user") != "admin":
        raise HTTPException(401, headers={"www-authenticate": "Basic"})
    return True


@pytest.mark.parametrize(
    ("authorize", "status"),
    [
        (is_admin, 403),
        (lambda request: is_admin(request), 403),
        (lambda request: request.headers.get("user"), 403),
        (lambda request: "user" in request.headers or RedirectResponse("/login"), 307),
        (ask_for_password, 401),
    ],
)
async def test_authorize_guards_every_route(authorize, status):
    async with client_of(dashboard(Scheduler(), authorize=authorize, read_only=False)) as client:
        for address in EVERYTHING:
            for method in ("GET", "HEAD", "POST"):
                response = await client.request(method, address, follow_redirects=False)
                expected = 303 if (method, status) == ("POST", 307) else status
                assert (response.status_code, len(response.text) < 50) == (expected, True)
        for address in [*PAGES, "style.css"]:
            assert (await client.get(address, headers={"user": "admin"})).status_code == 200


async def test_an_authorize_that_fails_admits_nobody():
    app = dashboard(Scheduler(), authorize=lambda request: request.headers["user"])
    async with client_of(app) as client:
        with pytest.raises(KeyError):
            await client.get("")


@pytest.mark.parametrize(
    ("arguments", "options", "complaint"),
    [
        ([Scheduler()], {}, "authorize"),
        ([Scheduler()], {"authorize": True}, "authorize must be a function"),
        ([Scheduler()], {"authorize": anyone, "read_only": "no"}, "read_only is a flag"),
        ([], {"authorize": anyone}, "one of each"),
        ([Scheduler(), Scheduler()], {"authorize": anyone}, "one dashboard for each"),
        (["postgresql://me:hunter2@/db"], {"authorize": anyone}, "cannot show a str; pass"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, complaint):
    with pytest.raises(TypeError, match=complaint):
        dashboard(*arguments, **options)


@in_memory
async def test_by_default_it_only_looks(site):
    job = await site.add(10, "mail")
    await site.open()
    token = site.client.cookies["aiodefer_form"]
    async with client_of(dashboard(site.scheduler, authorize=anyone)) as client:
        client.cookies = site.client.cookies
        for address in (*PAGES, "jobs?name=mail", f"job?id={job.id}"):
            page = Page(await client.get(address))
            assert page.status == 200
            assert not [form for form in page.all("form") if form.get("method") == "post"]
            assert "confirm?" not in page.response.text
        assert (await client.get(f"confirm?id={job.id}")).status_code == 403
        response = await client.post(f"change?do=pause&id={job.id}", data={"token": token})
    assert (response.status_code, job.paused) == (403, False)


@in_memory
async def test_another_site_cannot_forge_a_change(site):
    job, client = await site.add(10, "mail"), site.client
    address = f"change?do=pause&id={job.id}"
    assert (await client.post(address, data={"token": ""})).status_code == 403  # No cookie yet.
    await site.open()
    good = {"token": client.cookies["aiodefer_form"]}
    for form, headers in [
        ({}, {}),
        ({"token": "0" * 32}, {"sec-fetch-site": "same-origin"}),
        ({"token": "é"}, {}),
        (good, {"sec-fetch-site": "cross-site"}),
        (good, {"sec-fetch-site": "same-site"}),
        (good, {"origin": "http://testserver.example"}),
        (good, {"origin": "http://testserver:81"}),
        (good, {"origin": "null"}),
    ]:
        assert (await client.post(address, data=form, headers=headers)).status_code == 403
    assert (await client.get(address, params=good)).status_code == 405
    assert (await client.post(address, content=b"x" * 5000)).status_code == 413
    assert not job.paused
    for headers in [
        {"sec-fetch-site": "same-origin", "origin": "https://public.example"},
        {"origin": "http://testserver"},
        {"origin": "http://public.example", "x-forwarded-host": "public.example"},
    ]:
        await client.post(address, data=good, headers=headers)
        assert job.paused
        job.resume()


@in_memory
async def test_a_cancel_that_was_not_confirmed_and_a_way_back_off_the_site(site):
    job = await site.add(10, "mail")
    await site.open()
    form = {"token": site.client.cookies["aiodefer_form"]}
    assert "Cancel 1 job?" in Page(await site.client.post("change?do=cancel", data=form)).text
    assert job.state == "pending"
    for back in ("//other.example/", "https://other.example", "javascript:alert(1)", "../x"):
        response = await site.client.post(
            "change", params={"do": "resume", "back": back}, data=form, follow_redirects=False
        )
        assert response.headers["location"].startswith("./?done=")


async def test_hostile_text_stays_text(site):
    text = HOSTILE + "\x1b[2J\u202e"
    failed = await site.add(0, HOSTILE, text, key=text + "1", tag=text)
    waiting = await site.add(60, HOSTILE, text, key=text + "\r\n", tag=text)
    await site.add(Every(600, first=0), HOSTILE, text, key=text)
    await site.clock.advance(1)
    addresses = ["", "jobs", "runs", "series", f"job?id={failed.id}", f"confirm?id={waiting.id}"]
    pages = [await site.open(each) for each in addresses]
    pages += [await site.open(each, name=HOSTILE, tag=text) for each in ("jobs", "confirm")]
    for page in pages:
        assert HOSTILE in page.text
        assert page.all("script") == [{"src": "live.js"}]
        assert [image["src"] for image in page.all("img")] == ["icon.svg"]
        assert not {"\x1b", "\u202e"} & set(page.response.text)
    chips = [each["href"] for each in pages[1].all("a") if each.get("title") == "Key"]
    assert [waiting.id] in [(await site.open(each)).ids for each in chips]


@in_memory
async def test_objects_that_cannot_be_shown_break_no_page(site):
    class AwkwardError(Exception):
        def __repr__(self):
            raise RuntimeError

        __str__ = __repr__

    async def fail():
        raise AwkwardError

    odd = AwkwardError()
    job = await site.scheduler.schedule(9, print, odd, name="\ud800", key=odd, tag=("a", 1))
    failed = await site.scheduler.schedule(0, fail)
    await site.clock.advance(1)
    for address in (*PAGES, f"job?id={job.id}", f"job?id={failed.id}"):
        assert (await site.open(address)).status == 200
    assert (await site.open("jobs", name="\\ud800", tag="('a', 1)")).ids == [job.id]


async def test_a_bad_address_is_refused_with_the_rule(site):
    for address in (
        *("job", "job?id=x", f"job?id={2**63}", "jobs?state=x", "jobs?after=1_x", "jobs?key=%00"),
        *(f"jobs?name={'x' * 1001}", "runs?outcome=x", "?span=x", "?in=x", "series?offset=1.5"),
    ):
        page = await site.open(address)
        assert (page.status, "address" in page.text) == (400, True), address
    for address in ("jobs?after=5", "runs?after=5_5", "jobs?key=%ff", "?done=run&changed=x&left="):
        assert (await site.open(address)).status == 200, address


@in_memory
async def test_every_response_has_a_strict_policy(site):
    for address in EVERYTHING:
        headers = (await site.client.get(address)).headers
        policy = headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "frame-ancestors 'none'" in policy
        sources = {word for rule in policy.split(";") for word in rule.split()[1:]}
        assert sources == {"'none'", "'self'"}
        assert (headers["x-content-type-options"], headers["cache-control"]) == (
            "nosniff",
            "no-store",
        )


async def test_passwords_in_arguments_and_errors_are_masked(site):
    for text in ("amqp://me:hunter2@mq/", "host=db password=hunter2", "{'password': 'a hunter2'}"):
        job = await site.add(0, "broken", text)
        await site.clock.advance(1)
        for address in ("jobs", "runs", f"job?id={job.id}"):
            html = (await site.client.get(address)).text
            assert ("hunter2" in html, "***" in html) == (False, True)


@pytest.mark.parametrize("mount", ["", "/jobs", "/a b/jobs.v2"])
@pytest.mark.parametrize("prefix", ["", "/ops"])
async def test_it_works_under_any_mount_behind_a_proxy_that_tells_it_nothing(mount, prefix, clock):
    site = Site(Scheduler(clock=clock), clock)
    service = Starlette(routes=[Mount(mount, site.app)])

    async def proxy(scope, receive, send):
        assert scope["path"].startswith(f"{prefix}{mount}/")
        await service({**scope, "path": scope["path"].removeprefix(prefix)}, receive, send)

    site.client = client_of(proxy, f"http://testserver{prefix}{mount}/")
    async with site.scheduler, site.client:
        job = await site.add(10, "mail")
        page = await site.open("jobs")
        for _, attrs in page.elements:
            if (target := attrs.get("href") or attrs.get("src")) is not None:
                assert (await site.client.get(page.response.url.join(target))).status_code == 200
        await site.press(page, "Pause")
        assert job.paused
        job.cancel()


async def test_a_root_path_without_its_slash_gains_one():
    app = dashboard(Scheduler(), authorize=anyone)
    async with client_of(app, root_path="/ops/jobs") as client:
        response = await client.get("/ops/jobs")
    assert (response.status_code, response.url.path) == (200, "/ops/jobs/")


async def test_with_the_database_down_it_says_so_hides_the_password_and_recovers(cluster, clock):
    url = cluster.url().replace("postgres@", "postgres:hunter2@")
    jobs = DurableScheduler(url, schema="dashboard_outage", worker=False, clock=clock)
    app = dashboard(Scheduler(), jobs, authorize=anyone, read_only=False)
    async with jobs, client_of(app) as client:
        seen = [Page(await client.get(address)) for address in PAGES]
        await anyio.to_thread.run_sync(cluster.stop)
        try:
            down = [Page(await client.get(address)) for address in (*PAGES, "job?id=1", "confirm")]
            form = {"token": client.cookies["aiodefer_form"]}
            down.append(Page(await client.post("change?do=pause-all&name=a", data=form)))
            other = Page(await client.get("?in=memory"))
        finally:
            await anyio.to_thread.run_sync(cluster.start)
        seen += [Page(await client.get(address)) for address in PAGES]
    assert {page.status for page in (*seen, other)} == {200}
    assert {(page.status, "database cannot be used" in page.text) for page in down} == {(503, True)}
    assert "The store cannot be read" in other.text
    assert not [page for page in (*seen, *down, other) if "hunter2" in page.response.text]


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("value", ["'junk'", "x'ff00'", "-9223372036854775807", "1e300"])
async def test_a_damaged_row_breaks_no_page(site, sqlite, value):
    job = await site.add(Every(600, first=0), "broken", key="k")
    await site.clock.advance(20)
    await site.scheduler.stop()
    with closing(sqlite3.connect(sqlite.path, isolation_level=None)) as connection:
        for column in ("args", "series", "slot_at", "due_at", "is_paused", "state", "name", "key"):
            connection.execute(f"UPDATE aiodefer_jobs SET {column} = {value}")
            for address in (*PAGES, f"job?id={job.id}"):
                assert (await site.open(address)).status == 200, (column, address)


async def test_behind_a_prefix_and_a_login_a_button_leads_to_the_login_and_then_works(site):
    def login(request):
        response = PlainTextResponse("Welcome")
        response.set_cookie("user", "admin")
        return response

    def authorize(request):
        return "user" in request.cookies or RedirectResponse("/ops/login")

    app = dashboard(site.scheduler, authorize=authorize, read_only=False)
    service = Starlette(routes=[Route("/login", login), Mount("/jobs", app)])

    async def proxy(scope, receive, send):
        assert scope["path"].startswith("/ops/")
        await service({**scope, "path": scope["path"].removeprefix("/ops")}, receive, send)

    job = await site.add(10, "mail")
    async with client_of(proxy, "http://testserver/ops/jobs/") as site.client:
        assert (await site.open("jobs")).text == "Welcome"
        question = await site.press(await site.open("jobs"), "Cancel")
        site.client.cookies.delete("user")
        assert (await site.press(question, "destroy")).text == "Welcome"
        assert (await site.open("jobs")).ids == [job.id]
        assert "Cancelled 1 job." in (await site.press(question, "destroy")).text


@in_memory
async def test_a_filter_box_keeps_what_was_typed(site):
    key = 'amqp://me:hunter2@mq/ password=a "\u202e<'
    boxes = (await site.open("jobs", key=key)).all("input")
    assert [box["value"] for box in boxes if box["name"] == "key"] == [key]
