"""Each example, run the way its docstring says."""

import hashlib
import re
import runpy
import signal
import subprocess
import sys

import pytest
from aiohttp import WSMsgType, test_utils
from websockets.exceptions import ConnectionClosedOK
from websockets.sync.client import connect

from aiodefer import Scheduler
from aiodefer.testing import ManualClock, override

from .integrations.support import PATIENCE, ROOT, serve

EXAMPLES = ROOT / "examples"

needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def run(*arguments, cwd, input=""):
    command = [sys.executable, "-W", "error", *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, input=input, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout


def test_quickstart(tmp_path):
    output = run(EXAMPLES / "quickstart.py", cwd=tmp_path)
    assert re.findall(r"(\w+) \(registered", output) == ["first", "second", "third"]
    for words in ("from another thread", "the slow job ends", "so it still runs", "is cancelled"):
        assert output.count(words) == 1
    assert "never printed" not in output
    assert re.search("WARNING.*expire-order", output)
    assert output.endswith("dropped: expire-order\n")


def test_the_fastapi_service_passes_its_own_tests(tmp_path):
    tests = EXAMPLES / "test_fastapi_service.py"
    options = ["-p", "no:cacheprovider", "--basetemp", tmp_path / "inner"]
    assert "5 passed" in run("-m", "pytest", tests, *options, cwd=tmp_path)


@needs_signals
def test_the_fastapi_service_saves_the_last_edit_at_shutdown(tmp_path):
    with serve(EXAMPLES / "fastapi_service.py", "--folder", tmp_path, "--port", 0) as server:
        server.request("PUT", "/documents/7", '{"text": "draft"}')
        server.request("PUT", "/documents/7", '{"text": "final"}')
        server.stop(signal.SIGTERM)
    assert (tmp_path / "7.txt").read_text() == "final"


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_websocket_server_hangs_up_only_on_silence(anyio_backend):
    create_app = runpy.run_path(str(EXAMPLES / "aiohttp_websockets.py"))["create_app"]
    clock = ManualClock()
    app = create_app(60, Scheduler(clock=clock))
    async with (
        test_utils.TestClient(test_utils.TestServer(app)) as client,
        client.ws_connect("/") as websocket,
    ):
        for _ in range(3):
            await websocket.send_str("still here")
            assert await websocket.receive_str() == "still here"
            await clock.advance(59)
        clock.jump(1)  # Not `advance`: the run that closes may wait for this task to answer.
        farewell = await websocket.receive()
    assert (farewell.type, farewell.extra) == (WSMsgType.CLOSE, "idle")


@needs_signals
def test_the_websocket_server_says_goodbye_at_shutdown():
    with (
        serve(EXAMPLES / "aiohttp_websockets.py", "--idle", 600, "--port", 0) as server,
        connect("ws://localhost/", sock=server.connect(), open_timeout=PATIENCE) as websocket,
    ):
        websocket.send("hello")
        assert websocket.recv(PATIENCE) == "hello"
        assert "dropped" not in server.stop(signal.SIGTERM)
        with pytest.raises(ConnectionClosedOK, match="shutdown"):
            websocket.recv(PATIENCE)


@needs_signals
def test_the_trio_service_expires_entries():
    with (
        serve(EXAMPLES / "trio_service.py", "--port", 0) as server,
        server.connect() as connection,
        connection.makefile("rw") as stream,
    ):

        def ask(line):
            print(line, file=stream, flush=True)
            return stream.readline().strip()

        server.expect("entries: 0")
        assert ask("set kept yes 900") == "ok"
        assert ask("set brief old 900") == ask("set brief new 0.05") == "ok"
        assert "negative" in ask("set kept no -1")
        while (value := ask("get brief")) != "missing":
            assert value == "new"
        assert ask("get kept") == "yes"
        output = server.stop(signal.SIGINT)
    assert output.endswith("stopped after 2 runs\n")
    assert "dropped" not in output


def test_the_threaded_program_writes_every_checksum(tmp_path):
    contents = {f"{number:02}.bin": bytes([number]) * 1000 for number in range(50)}
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    output = run(EXAMPLES / "threaded_program.py", ".", "sums", cwd=tmp_path)
    assert "wrote 50 checksums" in output
    assert (tmp_path / "sums").read_text().splitlines() == [
        f"{hashlib.sha256(data).hexdigest()}  {name}" for name, data in contents.items()
    ]


def test_idle_timeouts_close_only_the_silent(tmp_path):
    *lines, summary = run(EXAMPLES / "idle_timeouts.py", cwd=tmp_path).splitlines()
    assert [re.findall(r"\d[\d,]*", line) for line in lines] == [
        ["30", "100,000", "0"],
        ["59", "90,000", "0"],
        ["60", "80,000", "10,000"],
        ["100", "40,000", "50,000"],
    ]
    assert summary.startswith("120,000 resets")


def test_the_crawler_fetches_each_page_once_and_holds_back_after_a_429(tmp_path):
    *lines, summary = run(EXAMPLES / "crawler.py", cwd=tmp_path).splitlines()
    answers = [(line[:3], line.rpartition("/")[2]) for line in lines]
    assert sorted(page for status, page in answers if status == "200") == ["", *"01234567"]
    # Only the requests that were already under way. All eight would fit in that second.
    assert 1 <= sum(status == "429" for status, _ in answers) <= 2
    assert summary == "crawled 9 pages"


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_reminder_bot_steers_each_users_reminders(anyio_backend, tmp_path, capsys):
    bot, clock = runpy.run_path(str(EXAMPLES / "reminder_bot.py")), ManualClock()
    jobs, answer = bot["jobs"], bot["answer"]

    async def heard_within(seconds):
        await clock.advance(seconds)
        return sorted(capsys.readouterr().out.splitlines())

    with override(jobs, clock=clock, url=f"sqlite:///{tmp_path}/test.db"):
        async with jobs:
            assert await answer("ann", "every 60 stretch") == "first at 00:01:00 UTC"
            for user, text in [("ann", "green tea"), ("ann", "toast"), ("bob", "toast")]:
                await answer(user, f"in 10 {text}")
            assert await heard_within(10) == ["@ann green tea", "@bob toast"]
            assert await heard_within(2) == ["@ann toast"]

            assert await answer("bob", "pause stretch") == "no such reminder is waiting"
            assert await answer("ann", "pause stretch") == "done"
            assert await answer("ann", "list") == "stretch: paused"
            assert await heard_within(120) == []
            await answer("ann", "resume stretch")
            await answer("ann", "now stretch")
            assert await heard_within(0) == ["@ann stretch"]
            assert await answer("ann", "list") == "stretch: 00:03:00 UTC"
            assert await answer("ann", "clear") == "forgot 1"
            assert await heard_within(600) == []

            texts = [f"tea {number}" for number in range(101)]
            await jobs.schedule_many(60, bot["remind"], [("bob", t) for t in texts], tag="bob")
            listed = (await answer("bob", "list")).splitlines()
            assert [line.partition(":")[0] for line in listed] == texts


def test_the_reminder_bot_remembers_through_a_restart(tmp_path):
    script = EXAMPLES / "reminder_bot.py"
    first = run(script, cwd=tmp_path, input="ann in 9000 tea\nann in -1 tea\nann help\n")
    assert re.fullmatch(r"first at .*\n.*negative.*\nsay: .*\n", first)
    second = run(script, cwd=tmp_path, input="ann list\nbob list\n")
    assert second == f"tea: {first[9:21]}\nyou have no reminders\n"
