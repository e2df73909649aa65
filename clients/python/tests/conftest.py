import itertools
import tempfile
from pathlib import Path

import pytest
import redis
import testbed
from redis_semaphore_native import SemaphoreConfig
from support import Form

_numbers = itertools.count()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def server():
    with testbed.server() as server:
        yield server


@pytest.fixture
def own_server():
    """For a test that harms its server or counts what is on it."""
    with testbed.server() as server:
        yield server


@pytest.fixture
def proxy(server):
    with testbed.proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def client(server):
    with redis.Redis(testbed.HOST, server.port) as client:
        yield client


@pytest.fixture
def short_path():
    """pytest's own folders can be too long for a socket's path."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(params=["sync", "async"])
def form(request):
    return Form(is_async=request.param == "async")


@pytest.fixture
def name():
    return f"test{next(_numbers)}"


@pytest.fixture
def config(name):
    """Makes configs for this test's semaphore."""
    return lambda limit=1, **options: SemaphoreConfig(name, limit, **options)
