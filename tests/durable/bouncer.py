"""A throwaway PgBouncer, by default in transaction mode, in front of a `Cluster`."""

import shutil
import subprocess
import time

import psycopg

_PORT = 6432  # It only names the socket, which is in the cluster's own directory.

_SETTINGS = """
[databases]
* = host={directory} port=5432 user=postgres

[pgbouncer]
unix_socket_dir = {directory}
listen_port = {port}
auth_type = any
max_client_conn = 200
log_connections = 0
log_disconnections = 0
"""

# Fewer server connections than any test has clients, handed out in turn, so that no client meets
# the same session twice running.
_POOL = {"pool_mode": "transaction", "default_pool_size": 3, "server_round_robin": 1}


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


class Bouncer:
    """Use it with `with`, then connect to `url()`."""

    def __init__(self, cluster, **pool):
        self._cluster = cluster
        self._pool = "".join(f"{name} = {value}\n" for name, value in (_POOL | pool).items())

    def __enter__(self):
        directory = self._cluster.directory
        settings, log = directory / "pgbouncer.ini", directory / "pgbouncer.log"
        settings.write_text(_SETTINGS.format(directory=directory, port=_PORT) + self._pool)
        with log.open("a") as output:
            self._process = subprocess.Popen(
                [find_pgbouncer(), settings],
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **self._cluster.account,
            )
        give_up_at = time.monotonic() + 60
        while True:
            try:
                psycopg.connect(self.url()).close()
                return self
            except psycopg.OperationalError:
                if self._process.poll() is not None or time.monotonic() > give_up_at:
                    self.__exit__()
                    raise RuntimeError(f"PgBouncer did not start:\n{log.read_text()}") from None
            time.sleep(0.02)

    def __exit__(self, *exc_info):
        self._process.kill()
        self._process.wait()

    def url(self, database="postgres"):
        return f"postgresql://postgres@/{database}?host={self._cluster.directory}&port={_PORT}"
