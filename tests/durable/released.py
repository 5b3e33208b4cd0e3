"""Stores and processes of earlier releases. The dumps are of 0.1."""

import io
import subprocess
import tarfile
from pathlib import Path

from .support import ROOT

COMMITS = {"0.1": "23d5bfe", "0.2": "b17bdcc"}
DUMPS = Path(__file__).parent / "dumps"

# What 0.1 names in its statements.
COLUMNS = """id, name, key, args, state, due_at, visible_at, token, attempts, lapses, may_retry,
    last_error, max_lateness, first_call_at, series, slot_at, runs, is_behind"""


def extract(directory, release):
    """A release's source, for PYTHONPATH. None in an sdist or a shallow clone."""
    try:
        command = ["git", "archive", COMMITS[release], "src"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True)
    except FileNotFoundError:
        return None
    if done.returncode != 0:
        return None
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (directory / member.name).parent.mkdir(parents=True, exist_ok=True)
            (directory / member.name).write_bytes(archive.extractfile(member).read())
    return directory / "src"


def restore(db):
    """A store with one row of each kind, and the ids 1 to 7."""
    db.run_script((DUMPS / f"{db.kind}-1.sql").read_text())


def fill(db, count):
    """Add far-off jobs to a restored store. On PostgreSQL, 30,000 make it a big one."""
    db.execute(
        f"WITH RECURSIVE numbers (n) AS (SELECT 8 UNION ALL SELECT n + 1 FROM numbers"
        f" WHERE n < {count + 7}) INSERT INTO aiodefer_jobs ({COLUMNS})"
        " SELECT n, 'later', 'key ' || n, '[]', 'pending', 4e15 + n, 4e15 + n, 0, 0, 0, true,"
        " NULL, NULL, NULL, NULL, NULL, 0, false FROM numbers"
    )
    db.execute(
        f"UPDATE aiodefer_job_ids SET last_id = {count + 7}"
        if db.kind == "sqlite"
        else f"SELECT setval('aiodefer_job_ids', {count + 7})"
    )


def rows(db):
    return db.execute(f"SELECT {COLUMNS} FROM aiodefer_jobs ORDER BY id")
