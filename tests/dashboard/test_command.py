"""`aiodefer dashboard` and the example, each in a process of its own."""

import re
import signal
import socket
import sys

import httpx
import pytest
from fastapi import Request

from aiodefer.durable import DurableScheduler

from ..durable.conftest import run  # noqa: F401
from ..integrations.support import PATIENCE, ROOT, serve
from .support import Page, client_of

needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def local_client():
    return httpx.Client(timeout=PATIENCE, trust_env=False, follow_redirects=True)


@pytest.fixture
def url(sqlite):
    jobs = DurableScheduler(sqlite.url)
    jobs.schedule_blocking(600, jobs.task("mail")(lambda: None), key="k")
    return sqlite.url


@needs_signals
@pytest.mark.parametrize("options", [[], ["--allow-changes"]])
def test_it_serves_only_those_who_have_its_link(url, options):
    with serve("-m", "aiodefer", "dashboard", url, *options) as server, local_client() as client:
        link, origin, token = server.expect(r"((http://127\.0\.0\.1:\d+)/(\S{32})/)\n").groups()
        assert Page(client.get(f"{link}jobs")).ids == [1]
        assert client.get(link[:-1]).url == link
        for path in ("", "jobs", "style.css", f"{token[:-1]}/", f"{token}x/jobs", "%C3%A9/"):
            assert client.get(f"{origin}/{path}").status_code == 403
        for host in ("other.example", "127.0.0.1.example", "localhost.example:80", ""):
            assert client.get(link, headers={"host": host}).status_code == 400
        assert client.get(link, headers={"host": "localhost:9"}).status_code == 200

        form = {"token": client.cookies.get("aiodefer_form", "")}
        response = client.post(f"{link}change?do=pause&id=1", data=form)
        assert response.status_code == (200 if options else 403)
        assert Page(client.get(f"{link}jobs?state=paused")).ids == [1] * len(options)
        assert ("it needs --allow-changes" in response.text) == (not options)
        output = server.stop(signal.SIGINT)
        assert output.count(token) == 1
        assert output.count("The dashboard did pause for {'id': 1}") == len(options)


def test_it_says_why_it_cannot_serve(run, url, tmp_path):  # noqa: F811
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, complaint in [
            ([url, "--port", taken.getsockname()[1]], "cannot listen on port"),
            ([url, "--port", 70_000], "a port is from 0 to 65535"),
            ([f"sqlite:///{tmp_path / 'absent.db'}"], "there is no job store"),
        ]:
            status, output, errors = run("dashboard", *arguments)
            assert (status, output, complaint in errors) == (1, "", True)
    assert not (tmp_path / "absent.db").exists()


@needs_signals
def test_the_example_has_a_past_and_troubles_to_show():
    example = ROOT / "examples" / "lively_shop.py"
    with serve(example, "--port", 0, "--hours", 7) as server, local_client() as client:
        page = Page(client.get(f"http://127.0.0.1:{server.port}/"))
        orders = Page(client.get(f"http://127.0.0.1:{server.port}/jobs/jobs?name=fulfil-order"))
        server.stop(signal.SIGINT)
    assert (len(orders.ids), "Waits for a signal" in orders.text) == (2, True)
    for words in ("No worker serves export-invoices", "sales-report failed", "back-up is paused"):
        assert words in page.text
    assert len(page.all("rect")) > 14


@pytest.mark.anyio
async def test_the_manuals_example_refuses_a_stranger_and_admits_an_admin(tmp_path, monkeypatch):
    manual = (ROOT / "docs" / "dashboard.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], example := {})

    @example["app"].get("/login")
    def login(request: Request):
        request.session["role"] = "admin"

    async with client_of(example["app"]) as client:
        assert (await client.get("/jobs/workers?in=memory")).status_code == 403
        await client.get("/login")
        assert (await client.get("/jobs/workers?in=memory")).status_code == 200
