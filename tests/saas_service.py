"""The tutorial's service, in processes of its own."""

import json
import os
import subprocess
from contextlib import contextmanager

from .integrations.support import Server


@contextmanager
def start(python, command, cwd, env):
    """Runs a module, with none of the service's settings but those in `env`."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("SAAS_")}
    process = subprocess.Popen(
        [python, "-u", "-m", *command.split()],
        cwd=cwd,
        env=inherited | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    server = Server(process)
    try:
        yield server
    finally:
        process.kill()
        process.wait()
        server.reader.join(10)


@contextmanager
def start_web(python, package, cwd, env):
    with start(python, f"uvicorn --factory {package}.main:create_app --port 0", cwd, env) as web:
        web.port = int(web.expect(r"127\.0\.0\.1:([1-9]\d*)\D")[1])
        yield web


def call(web, method, path, **body):
    return json.loads(web.request(method, path, json.dumps(body)) or "null")
