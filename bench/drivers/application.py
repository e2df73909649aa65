"""Uses a whole client as an application does, heartbeats and all. application.js is its twin.

It speaks as driver.py does. Its results are its own CPU µs from the start, and what the work gave.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from dataclasses import dataclass
from functools import partial

import limits
import redis
import redis.asyncio
import redis_semaphore
import redis_semaphore_native


@dataclass(frozen=True)
class Scenario:
    kind: str
    # "ours" or "peer".
    lease: str
    port: int
    name: str
    limit: int
    ttl_ms: int
    # Blocks in a row, tasks or leases.
    count: int
    hold_ms: int = 0


Semaphore = redis_semaphore.Semaphore | redis_semaphore_native.NamedSemaphore
Work = Callable[[], Awaitable[object]]


def semaphores(
    scenario: Scenario, client: redis.Redis | redis.asyncio.Redis
) -> Callable[[], Semaphore]:
    """Gives a task its semaphore. Ours is shared, but one of the peer's holds only one lease."""
    name, limit, ttl_s = scenario.name, scenario.limit, scenario.ttl_ms / 1000
    if scenario.lease == "ours":
        ours = redis_semaphore_native.Client(f"redis://127.0.0.1:{scenario.port}")
        shared = ours.semaphore(f"semaphore:{name}", limit, ttl_s)
        return lambda: shared
    config = redis_semaphore.SemaphoreConfig(name, limit, lock_timeout=ttl_s)
    return lambda: redis_semaphore.Semaphore(client, config)


def for_tasks(scenario: Scenario) -> Callable[[], AbstractAsyncContextManager[object]]:
    client = redis.asyncio.Redis(
        host="127.0.0.1",
        port=scenario.port,
        max_connections=2 * scenario.count,
        socket_timeout=None,
        socket_connect_timeout=None,
    )
    return semaphores(scenario, client)


async def cycle_in_thread(scenario: Scenario) -> Work:
    """Enters and leaves a block, again and again."""
    client = redis.Redis("127.0.0.1", scenario.port, socket_timeout=None)
    semaphore: AbstractContextManager[object] = semaphores(scenario, client)()

    def blocks() -> None:
        for _ in range(scenario.count):
            with semaphore:
                pass

    await asyncio.to_thread(blocks)
    return lambda: asyncio.to_thread(blocks)


async def cycle(scenario: Scenario) -> Work:
    """The same in a task."""
    semaphore = for_tasks(scenario)()

    async def blocks() -> None:
        for _ in range(scenario.count):
            async with semaphore:
                pass

    await blocks()
    return blocks


async def rate(scenario: Scenario) -> Work:
    """Makes one call after another under a minute's rate, in a thread."""
    url, item = f"redis://127.0.0.1:{scenario.port}", limits.RateLimitItemPerMinute(scenario.limit)
    call: Callable[[], object]
    if scenario.lease == "ours":
        call = (
            redis_semaphore_native.Client(url).rate_limiter("requests", scenario.limit, 60).acquire
        )
    else:
        call = partial(
            limits.strategies.MovingWindowRateLimiter(limits.storage.RedisStorage(url)).hit, item
        )

    def calls() -> None:
        for _ in range(scenario.count):
            call()

    await asyncio.to_thread(calls)
    return lambda: asyncio.to_thread(calls)


async def crowd(scenario: Scenario) -> Work:
    """All tasks ask at once, and each holds once. Gives the ms at which each began and ended."""
    semaphore = for_tasks(scenario)
    async with semaphore():
        pass

    async def task() -> tuple[float, float]:
        async with semaphore():
            granted = time.monotonic() * 1000
            await asyncio.sleep(scenario.hold_ms / 1000)
            return granted, time.monotonic() * 1000

    return lambda: asyncio.gather(*(task() for _ in range(scenario.count)))


async def keep(scenario: Scenario) -> Work:
    """Holds many leases and does nothing else. Their refreshes are spread over the period."""
    semaphore = for_tasks(scenario)
    started, apart_s = time.monotonic(), scenario.ttl_ms / 3000 / scenario.count
    for number in range(scenario.count):
        await asyncio.sleep(started + number * apart_s - time.monotonic())
        await held.enter_async_context(semaphore())
    return lambda: asyncio.sleep(scenario.hold_ms / 1000)


held = AsyncExitStack()
KINDS = {prepare.__name__: prepare for prepare in (cycle_in_thread, cycle, rate, crowd, keep)}


async def main() -> None:
    scenario = Scenario(**json.loads(sys.argv[1]))
    work = await KINDS[scenario.kind](scenario)
    print("connected", flush=True)
    await asyncio.to_thread(input)
    before_s = time.process_time()
    result = await work()
    print(json.dumps([(time.process_time() - before_s) * 1e6, result]), flush=True)
    await asyncio.to_thread(sys.stdin.read)
    # Nobody waits for the leases' release.
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main())
