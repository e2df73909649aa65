import os
import signal
import subprocess
from contextlib import suppress

import pytest
import redis
import testbed


@pytest.fixture
def server():
    with testbed.server() as server:
        yield server


@pytest.fixture
def client(server):
    with redis.Redis.from_url(server.url, protocol=3, decode_responses=True) as client:
        yield client


@pytest.fixture
def start(server, tmp_path):
    (tmp_path / "redis-cli").symlink_to(testbed.cli_path())
    environment = {
        **os.environ,
        "REDIS_URL": server.url,
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
    }
    started = []
    # A shell's background job ignores SIGINT, and its children would too unless it has a handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def start(command, variables=(), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        env = environment | dict(variables)
        started.append(subprocess.Popen(command, env=env, start_new_session=True, **options))
        return started[-1]

    yield start
    for process in started:
        # With the workers that it has forked.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
