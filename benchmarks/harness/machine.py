"""The hardware and the versions that a run was made with."""

import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

_PACKAGES = (
    "aiodefer anyio uvloop trio cronsim aiojobs APScheduler psycopg asyncpg PgQueuer Procrastinate"
    " DBOS"
)


def describe_machine() -> str:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = [f"{platform.python_implementation()} {platform.python_version()}"]
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return (
        f"{_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB, "
        f"{platform.system()} {platform.machine()}; {', '.join(versions)}."
    )


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or "Unknown processor"
