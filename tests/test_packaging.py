"""The package as a user gets it: built, installed elsewhere, type-checked and imported."""

import importlib
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

import aiodefer

from .saas_service import call, start_web

ROOT = Path(__file__).parents[1]

PUBLIC_NAMES = {
    "aiodefer": """
        AiodeferError Clock Cron CronError Debounce DelayTooLongError Every Job JobCancelledError
        JobEvent JobExpiredError JobState KeyConflictError Retry Run Scheduler SchedulerClosedError
        SchedulerFullError Statistics StopReport SystemClock current_run Limit Snooze
        Calendar RRule parse_trigger Wait JobProgress Scope
    """,
    "aiodefer.dashboard": "dashboard",
    "aiodefer.durable": """
        DurableScheduler JobFailedError StoreError StoreStatistics StoredJob StoredRun
        TaskStatistics WorkerInfo Tasks current_jobs resource StepFailedError StoredStep steps
    """,
    "aiodefer.durable.steps": "gather receive run sleep",
    "aiodefer.integrations.aiohttp": "get_jobs get_scheduler setup",
    "aiodefer.integrations.fastapi": "JobsDep SchedulerDep get_jobs get_scheduler lifespan",
    "aiodefer.integrations.opentelemetry": "tracing",
    "aiodefer.integrations.prometheus": "SchedulerCollector",
    "aiodefer.testing": "CapturedCall ManualClock capture override",
    "aiodefer.timers": """
        ConcurrentTimerWheel DeadlineQueue HierarchicalTimerWheel TimerHeap TimerMetrics TimerWheel
    """,
}
EXTRAS = "aiohttp fastapi opentelemetry prometheus_client psycopg pydantic starlette trio uvloop"

USER_CODE = """
from functools import partial
from typing import assert_type

from aiodefer import Every, Job, Scheduler

async def fetch(url: str, *, tries: int = 1) -> bytes:
    return url.encode()

def measure(data: bytes) -> int:
    return len(data)

async def main(scheduler: Scheduler) -> None:
    assert_type(await scheduler.schedule(1, fetch, "/"), Job[bytes])
    assert_type(await scheduler.schedule(1, partial(fetch, tries=2), "/"), Job[bytes])
    assert_type(await scheduler.schedule(Every(1), lambda: fetch("/")), Job[bytes])
    assert_type(await (await scheduler.schedule(1, measure, b"", key=1)).result(), int)
    assert_type(scheduler.schedule_threadsafe(1, measure, b"").future().result(), int)
    await scheduler.schedule(1, fetch, 404)  # wrong
    await scheduler.schedule(1, fetch)  # wrong
    await scheduler.schedule(1, measure, b"", b"")  # wrong
    await scheduler.schedule(1, measure, b"", on_stop="never")  # wrong
    await scheduler.schedule("1", measure, b"")  # wrong
    scheduler.schedule_threadsafe(1, measure, "text")  # wrong
"""

DASHBOARD_CODE = """
import asyncio, sys
from aiodefer import Scheduler
try:
    from aiodefer.dashboard import dashboard
except ImportError as error:
    print(error)
    sys.exit()

async def send(message):
    print(message.get("status", ""))

app = dashboard(Scheduler(), authorize=lambda request: True)
for path in ("/", "/jobs", "/series", "/style.css", "/live.js", "/icon.svg"):
    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": []}
    asyncio.run(app(scope, None, send))
"""


def run(*command, cwd, check=True):
    # The checkout must not be importable by way of the environment.
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "MYPYPATH")}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result.stdout


def install(source, folder):
    """The Python of a new environment that holds `source` and its requirements, and no more."""
    venv.create(folder / "env", symlinks=os.name != "nt")
    python = Path(sysconfig.get_path("scripts", "venv", {"base": folder / "env"})) / "python"
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", folder / "env"]
    run(*pip, "install", "--no-compile", source, cwd=folder)
    return python


def check_quickstart(python, folder):
    location = run(python, "-c", "import aiodefer; print(aiodefer.__file__)", cwd=folder)
    assert Path(location.strip()).resolve().is_relative_to(folder.resolve())
    (folder / "quickstart.py").write_bytes((ROOT / "examples" / "quickstart.py").read_bytes())
    output = run(python, "-W", "error", "quickstart.py", cwd=folder)
    assert output.endswith("dropped: expire-order\n")


def check_types(python, folder):
    (folder / "user.py").write_text(USER_CODE)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python]
    report = run(*mypy, "user.py", cwd=folder, check=False)
    refused = {int(line) for line in re.findall(r"^user\.py:(\d+): error", report, re.MULTILINE)}
    lines = enumerate(USER_CODE.splitlines(), 1)
    assert refused == {number for number, line in lines if line.endswith("# wrong")}, report


def check_dashboard(python, wheel, folder):
    """With its own extra alone, and so without pydantic."""
    program = [python, "-W", "error", "-c", DASHBOARD_CODE]
    assert "aiodefer[dashboard]" in run(*program, cwd=folder)
    install(f"{wheel}[dashboard]", folder)
    assert run(*program, cwd=folder).split() == ["200"] * 6


def check_tutorial(python, folder):
    """A copy of its service runs on the installed aiodefer."""
    shutil.copytree(ROOT / "examples" / "saas", folder / "saas")
    # Installing FastAPI and SQLAlchemy would take seconds, so they are borrowed from the tests'
    # environment. Its editable aiodefer stays behind, since PYTHONPATH follows no .pth file.
    paths = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    assert [path for path in paths if Path(path, "aiodefer").exists()] == []
    with start_web(python, "saas", folder, {"PYTHONPATH": os.pathsep.join(paths)}) as web:
        call(web, "POST", "/accounts", email="ann@example.com")
        call(web, "POST", "/accounts/1/payment", plan="pro")
        web.expect("Mail to 'ann@example.com': 'You are now on the pro plan'")


def check_contents(sdist, wheel):
    package = ROOT / "src" / "aiodefer"
    sources = {path.relative_to(package.parent).as_posix() for path in package.rglob("*.py")}
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources |= {
        path.relative_to(package.parent).as_posix()
        for folder in ("templates", "static")
        for path in (package / "dashboard" / folder).iterdir()
    }
    assert shipped >= sources | {
        "aiodefer/py.typed",
        "aiodefer/durable/_store/postgres/functions.sql",
    }
    assert all(name.startswith("aiodefer/") for name in shipped)
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names >= {"LICENSE", "README.md", "examples/quickstart.py", "tests/conftest.py"}
    assert [name for name in names if re.search(r"\.venv|_cache|__pycache__", name)] == []


# One test, because parallel workers would each build a shared fixture again.
@pytest.mark.timeout(600)
def test_the_built_package_works_elsewhere(tmp_path):
    # The wheel is built from the sdist, and so proves that too. The next test builds in isolation.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT, cwd=tmp_path)
    [sdist], [wheel] = tmp_path.glob("dist/*.tar.gz"), tmp_path.glob("dist/*-py3-none-any.whl")
    check_contents(sdist, wheel)
    python = install(wheel, tmp_path)
    check_quickstart(python, tmp_path)
    check_types(python, tmp_path)
    check_dashboard(python, wheel, tmp_path)
    check_tutorial(python, tmp_path)


@pytest.mark.timeout(600)
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_it_installs_from_a_git_url(tmp_path):
    check_quickstart(install(f"git+{ROOT.as_uri()}", tmp_path), tmp_path)


def test_importing_it_imports_no_extra(tmp_path):
    program = "import sys, aiodefer, aiodefer.integrations; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", program, cwd=tmp_path).split())
    assert "aiodefer" in loaded
    assert loaded & {*EXTRAS.split(), "aiodefer.durable"} == set()


def test_the_integrations_do_not_import_the_durable_layer(tmp_path):
    imports = ", ".join(name for name in PUBLIC_NAMES if ".integrations." in name)
    program = f"import sys, {imports}; print('aiodefer.durable' in sys.modules)"
    assert run(sys.executable, "-c", program, cwd=tmp_path) == "False\n"


def test_every_extra_is_declared():
    declared = distribution("aiodefer").metadata.get_all("Provides-Extra")
    assert " ".join(sorted(declared)) == (
        "aiohttp dashboard durable fastapi opentelemetry postgres prometheus rrule trio uvloop"
    )


def test_no_other_module_is_public():
    modules = [each.name for each in pkgutil.walk_packages(aiodefer.__path__, "aiodefer.")]
    public = {name for name in modules if "._" not in name}
    assert public | {"aiodefer"} == {*PUBLIC_NAMES, "aiodefer.integrations"}


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_a_module_exports_exactly_its_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC_NAMES[name].split())
    assert [each for each in module.__all__ if not getattr(module, each).__doc__] == []
