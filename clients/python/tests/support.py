"""What the tests share: one way to drive both forms, and ways to wait."""

import asyncio
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import redis
import redis.asyncio
import testbed
from redis_semaphore_native import Semaphore
from testbed import HOST, TIMEOUT_S, wait_until

PROJECT = Path(__file__).resolve().parents[1]
# Short enough to outlive in a test, long enough for a heartbeat on a busy machine.
SHORT_LEASE = 2.0


class Form:
    """`await form.release(semaphore)` calls `release` or `arelease`, and so on."""

    def __init__(self, is_async):
        self.is_async = is_async
        self.redis = redis.asyncio if is_async else redis

    def client(self, endpoint, **options):
        return self.redis.Redis(host=HOST, port=endpoint.port, **options)

    def semaphore(self, endpoint, config, on_lock_lost=None, **options):
        return Semaphore(self.client(endpoint, **options), config, on_lock_lost)

    def cluster(self, endpoint, **options):
        return self.redis.RedisCluster(host=HOST, port=endpoint.port, **options)

    def sentinel(self, deployment, **options):
        addresses = [(HOST, sentinel.port) for sentinel in deployment.sentinels]
        return self.redis.Sentinel(addresses, **options).master_for(deployment.SERVICE)

    def __getattr__(self, method):
        async def call(semaphore, *arguments, **options):
            if self.is_async:
                return await getattr(semaphore, f"a{method}")(*arguments, **options)
            return getattr(semaphore, method)(*arguments, **options)

        return call

    async def lost(self, semaphore, timeout=TIMEOUT_S):
        if self.is_async:
            return await semaphore.await_lock_lost(timeout)
        return semaphore.wait_for_lock_lost(timeout)

    @asynccontextmanager
    async def holding(self, semaphore):
        if self.is_async:
            async with semaphore as entered:
                yield entered
        else:
            with semaphore as entered:
                yield entered

    def start(self, method, semaphore):
        """Makes the call from another task or thread, and gives something to await."""
        if self.is_async:
            return asyncio.ensure_future(getattr(semaphore, f"a{method}")())
        return asyncio.wrap_future(in_thread(getattr(semaphore, method)))


def in_thread(function, *arguments):
    future = Future()
    future.set_running_or_notify_cancel()

    def run():
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def until(what, probe):
    return await asyncio.wrap_future(in_thread(wait_until, what, probe))


async def queued(semaphore, count=1):
    await until(f"{count} in the queue", lambda: semaphore.status(1).waiter_count == count)


async def soon(awaitable):
    return await asyncio.wait_for(awaitable, TIMEOUT_S)


def is_idle(semaphore):
    status = semaphore.status()
    return (status.used_slots, status.waiter_count) == (0, 0)


def evict(client, semaphore):
    assert client.execute_command("SEM.RELEASE", semaphore.config.key, semaphore.identifier) == 1


def server_time(client):
    seconds, microseconds = client.time()
    return seconds + microseconds / 1e6


def wait_for_server_time(client, moment):
    wait_until("the server's clock", lambda: server_time(client) > moment)


def calls_of(client, command):
    return client.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]


@contextmanager
def program(source, *arguments):
    """Runs Python source in a process of its own."""
    command = [sys.executable, "-u", "-c", textwrap.dedent(source), *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(source, *arguments):
    """The lines that the source prints, once it has ended well."""
    with program(source, *arguments) as process:
        output = process.communicate(timeout=TIMEOUT_S)[0]
        assert process.returncode == 0
        return output.splitlines()


def wait_until_idle(semaphore):
    wait_until("an idle semaphore", lambda: is_idle(semaphore))


@contextmanager
def one_node_cluster(*config):
    with (
        testbed.reserved_port() as bus,
        testbed.server("cluster-enabled yes", f"cluster-port {bus}", *config) as node,
    ):
        admin = redis.Redis(HOST, node.port)
        admin.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        wait_until(
            "the cluster", lambda: "state:ok" in admin.execute_command("CLUSTER", "INFO").decode()
        )
        yield node
