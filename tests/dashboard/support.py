"""A dashboard with a few kinds of job behind it, and its pages as a reader sees them."""

import socket
import threading
from contextlib import contextmanager
from html.parser import HTMLParser

import httpx
import uvicorn

from aiodefer import Limit, Retry, Scheduler
from aiodefer.dashboard import dashboard

HOSTILE = (
    """<img src=x onerror="document.title='taken'">'"></a><script>alert(1)</script>{{7*7}}&lt;"""
)


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.response = response
        self.status = response.status_code
        self.elements = []
        self._words = []
        self.feed(response.text)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        self._words.append("" if tag in ("a", "span", "time") else " ")

    def handle_data(self, data):
        self._words.append(data)

    def all(self, tag):
        return [attrs for name, attrs in self.elements if name == tag]

    @property
    def ids(self):
        """Of the jobs that it lists."""
        rows = (row.get("id", "") for row in self.all("tr"))
        return [int(each[4:]) for each in rows if each.startswith("job-")]

    @property
    def next(self):
        return next((each["href"] for each in self.all("a") if each.get("rel") == "next"), None)


def client_of(app, base_url="http://testserver", **options):
    transport = httpx.ASGITransport(app, **options)
    return httpx.AsyncClient(transport=transport, base_url=base_url, follow_redirects=True)


class Site:
    def __init__(self, scheduler, clock, **options):
        self.scheduler, self.clock = scheduler, clock
        self.is_stored = not isinstance(scheduler, Scheduler)
        self.ran = []
        self.is_broken = True

        async def mail(text: str = "") -> None:
            self.ran.append(text)

        async def break_down(text: str = "") -> None:
            if self.is_broken:
                raise ValueError(f"no good: {text}")
            self.ran.append(text)

        async def take_long(text: str = "") -> None:
            await clock.sleep(86_400)

        async def crawl(text: str = "") -> None:
            await clock.sleep(86_400)

        async def hostile(text: str = "") -> None:
            raise ValueError(text)

        self._tasks = {
            "mail": (mail, {}),
            "broken": (break_down, {"retry": Retry(2, backoff=[10])}),
            "slow": (take_long, {}),
            "crawl": (crawl, {"limit": Limit("polite", concurrency=1, by=lambda text: text)}),
            HOSTILE: (hostile, {}),
        }
        if self.is_stored:
            for name, (function, declared) in self._tasks.items():
                scheduler.task(name, **declared)(function)
        defaults = {"authorize": lambda request: True, "read_only": False}
        self.app = dashboard(scheduler, **defaults | options)
        self.client = client_of(self.app)

    async def add(self, when, name, *args, **options):
        function, declared = self._tasks[name]
        options |= {} if self.is_stored else {"name": name, **declared}
        return await self.scheduler.schedule(when, function, *args, **options)

    async def add_many(self, when, name, count, **options):
        if self.is_stored:
            await self.scheduler.schedule_many(when, self._tasks[name][0], [()] * count, **options)
        else:
            for _ in range(count):
                await self.add(when, name, **options)

    async def open(self, address="", **query):
        return Page(await self.client.get(address, params=query or None))

    async def press(self, page, label):
        """Follow the one button or link of `page` whose accessible name begins with `label`."""
        found, form = [], None
        for index, (tag, attrs) in enumerate(page.elements):
            form = index if tag == "form" else form
            if attrs.get("aria-label", attrs.get("class", "")).startswith(label):
                found.append(attrs["href"] if tag == "a" else form)
        [target] = found
        if isinstance(target, str):
            return await self.open(target)
        form, *fields = (attrs for _, attrs in page.elements[target : target + 3])
        data = {field["name"]: field["value"] for field in fields}
        return Page(await self.client.post(form["action"], data=data))

    async def confirm(self, page, label):
        """Press a button that asks a question, and agree."""
        return await self.press(await self.press(page, label), "destroy")

    def restart(self):
        """From now on another dashboard answers, as one in another process would."""
        app = dashboard(self.scheduler, authorize=lambda request: True, read_only=False)
        self.client._transport.app = app


@contextmanager
def serving(app):
    """Serve `app` on loopback, from a thread. Gives its address."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()
