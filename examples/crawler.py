"""A polite crawler: two requests at once and ten a second for each host, and it obeys a 429.

    python examples/crawler.py [URL]

With no URL it crawls a small site of its own, which turns it away for a second. A page that waits
for its host is only a pending job, so its timeout has not begun, and other hosts go on.
"""

import asyncio
import re
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urldefrag, urljoin, urlsplit

import aiohttp
from aiohttp import web

from aiodefer import Limit, Retry, Scheduler, Snooze

PER_HOST = Limit("crawl", concurrency=2, rate=10, per=1, by=lambda url: urlsplit(url).hostname)
RETRY = Retry(3, backoff=[1, 10], on=(aiohttp.ClientConnectionError, TimeoutError))


async def crawl(root: str) -> None:
    found: set[str] = set()

    async def visit(url: str) -> None:
        if url.startswith(root) and url not in found:
            found.add(url)
            await scheduler.schedule(0, fetch, url, limit=PER_HOST, retry=RETRY, timeout=30)

    async def fetch(url: str) -> None:
        async with session.get(url) as response:
            print(response.status, url)
            if response.status == 429:
                wait = response.headers.get("Retry-After", "")
                raise Snooze(int(wait) if wait.isdecimal() else 60, hold_limit=True)
            page = await response.text(errors="replace")
        for link in re.findall(r'href="([^"]*)"', page):
            await visit(urldefrag(urljoin(url, link)).url)

    async with aiohttp.ClientSession() as session, Scheduler() as scheduler:
        await visit(root)
        await scheduler.join()
    print(f"crawled {len(found)} pages")


@asynccontextmanager
async def small_site() -> AsyncIterator[str]:
    reopens_at: float | None = None

    async def page(request: web.Request) -> web.Response:
        nonlocal reopens_at
        if request.path != "/":
            reopens_at = reopens_at or time.monotonic() + 1
            if time.monotonic() < reopens_at:
                return web.Response(status=429, headers={"Retry-After": "1"})
        links = "".join(f'<a href="/{number}">{number}</a>' for number in range(8))
        return web.Response(text=links, content_type="text/html")

    app = web.Application()
    app.router.add_get("/{page:.*}", page)
    runner = web.AppRunner(app)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/"
    finally:
        await runner.cleanup()


async def main() -> None:
    if len(sys.argv) > 1:
        await crawl(sys.argv[1])
    else:
        async with small_site() as url:
            await crawl(url)


if __name__ == "__main__":
    asyncio.run(main())
