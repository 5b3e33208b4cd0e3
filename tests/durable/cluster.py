"""A throwaway PostgreSQL cluster, made from the installed binaries and reached by a Unix socket."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg


def find_binaries():
    """The directory that holds `initdb` and `postgres`, or None."""
    # Debian keeps them off the PATH, one directory for each major version.
    debian = sorted(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"),
        key=lambda path: float(path.parts[-3]),
        reverse=True,
    )
    for initdb in filter(None, [shutil.which("initdb"), *debian]):
        directory = Path(initdb).resolve().parent
        if (directory / "postgres").exists():
            return directory
    return None


class Cluster:
    """Use it with `with`, then connect to `url()`. It is deleted at the end of the block."""

    def __init__(self, *, fsync=False):
        self._binaries = find_binaries()
        if self._binaries is None:
            raise FileNotFoundError("PostgreSQL's initdb and postgres are not installed")
        self._fsync = fsync
        self._server = None
        self.account = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self.account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        # Not under TMPDIR: a socket's path must be short, and `nobody` must be able to reach it.
        self.directory = Path(tempfile.mkdtemp(prefix="aiodefer-pg-", dir="/tmp"))
        try:
            if self.account:
                os.chown(self.directory, self.account["user"], self.account["group"])
            options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale"]
            if self._spawn("initdb", *options, "--no-sync", "data").wait() != 0:
                raise RuntimeError(f"initdb failed:\n{self._log()}")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.directory)

    def url(self, database="postgres"):
        return f"postgresql://postgres@/{database}?host={self.directory}&port=5432"

    def start(self):
        settings = [
            "listen_addresses=",
            "port=5432",
            f"unix_socket_directories={self.directory}",
            f"fsync={'on' if self._fsync else 'off'}",
        ]
        self._server = self._spawn("postgres", "-D", "data", *(f"--{each}" for each in settings))
        give_up_at = time.monotonic() + 60
        while True:
            try:
                psycopg.connect(self.url()).close()
                return
            except psycopg.OperationalError:
                if self._server.poll() is not None or time.monotonic() > give_up_at:
                    raise RuntimeError(f"PostgreSQL did not start:\n{self._log()}") from None
            time.sleep(0.02)

    def stop(self):
        """Stop as in a crash: connections are cut, and the next start has to recover."""
        if self._server is not None:
            self._server.send_signal(signal.SIGQUIT)
            self._server.wait()
            self._server = None

    def _spawn(self, program, *arguments):
        with (self.directory / "log").open("a") as log:
            return subprocess.Popen(
                [self._binaries / program, *arguments],
                cwd=self.directory,
                env={"LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self.account,
            )

    def _log(self):
        return (self.directory / "log").read_text(errors="replace")
