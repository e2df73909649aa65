"""Both modes of confirmation beside Lua and etcd: a crash's outage, and a safe pair's cost."""

import asyncio
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial

import aetcd  # type: ignore[import-untyped]
import psutil
import redis
import redis_semaphore
import redis_semaphore_native
import testbed

from .. import commands, etcd, wire
from ..figures import PY, Figure, Goal, Section, fewer, interleave

ALL = "confirm all"
LONG_ONLY = "confirm long"
LUA = "npm peer with WAIT"
ETCD = "etcd"
DOWN_AFTER_MS = 5_000
WORKERS = 8
LIMITS = {"with permits to spare": 100, "with every permit in use": 4}
CONNECTIONS = 50
WINDOW_S = 2.0
# The calls after the outage that show that it is over.
CALLS_AFTERWARDS = 50

Kill = Callable[[], None]
Call = Callable[[], None]


def outage(rounds: int) -> list[Figure]:
    """How long an application makes no call after `kill -9` of the primary."""
    figures = []
    logging.disable(logging.ERROR)
    for usage, limit in LIMITS.items():
        figure = Figure(Section.FAILOVER, f"Longest time without a call, {usage}: s")
        figure.goals.append(Goal(ALL, "≤", 1.15, PY))
        deployments: dict[str, Callable[[], AbstractContextManager[tuple[Call, Kill]]]] = {
            ALL: partial(_under_sentinel, _ours, limit, "semaphore.confirm all"),
            PY: partial(_under_sentinel, _peer, limit),
        }
        if limit > WORKERS:
            deployments |= {LONG_ONLY: partial(_under_sentinel, _ours, limit), ETCD: _on_etcd}
        for subject in interleave(deployments, fewer(rounds)):
            with deployments[subject]() as (call, kill):
                figure.add(subject, _longest_gap(call, kill))
        figures.append(figure)
    logging.disable(logging.NOTSET)
    return figures


def _longest_gap(call: Call, kill: Kill) -> float:
    done_at: list[float] = []
    stop = threading.Event()

    def work() -> None:
        while not stop.is_set():
            try:
                call()
                done_at.append(time.monotonic())
            except (redis.RedisError, redis_semaphore.RedisSemaphoreError, aetcd.ClientError):
                time.sleep(0.1)
            except redis_semaphore_native.RedisSemaphoreError:
                time.sleep(0.1)

    with ThreadPoolExecutor(WORKERS) as pool, ExitStack() as stack:
        workers = [pool.submit(work) for _ in range(WORKERS)]
        stack.callback(stop.set)
        testbed.wait_until("it is at work", lambda: len(done_at) > 10 * CALLS_AFTERWARDS)
        kill()
        enough = len(done_at) + CALLS_AFTERWARDS
        testbed.wait_until("it is at work again", lambda: len(done_at) > enough, timeout_s=120)
    for worker in workers:
        worker.result()
    return max(later - earlier for earlier, later in itertools.pairwise(sorted(done_at)))


@contextmanager
def _under_sentinel(
    connect: Callable[[testbed.Sentinels, int], Call], limit: int, *config: str
) -> Iterator[tuple[Call, Kill]]:
    with testbed.sentinels(*config) as group:
        for sentinel in group.sentinels:
            with wire.client(sentinel) as operator:
                operator.sentinel_set(group.SERVICE, "down-after-milliseconds", DOWN_AFTER_MS)
        yield connect(group, limit), group.nodes[0].kill


def _ours(group: testbed.Sentinels, limit: int) -> Call:
    url = f"{group.sentinels[0].url}?sentinel={group.SERVICE}"
    config = redis_semaphore_native.SemaphoreConfig("api", limit)
    semaphore = redis_semaphore_native.Semaphore(url, config)

    def call() -> None:
        with semaphore:
            time.sleep(0.02)

    return call


def _peer(group: testbed.Sentinels, limit: int) -> Call:
    sentinels = redis.Sentinel([(testbed.HOST, sentinel.port) for sentinel in group.sentinels])
    primary = sentinels.master_for(group.SERVICE)

    def call() -> None:
        with redis_semaphore.Semaphore(primary, redis_semaphore.SemaphoreConfig("api", limit)):
            time.sleep(0.02)

    return call


@contextmanager
def _on_etcd() -> Iterator[tuple[Call, Kill]]:
    """It has no semaphore, so each worker takes a lock of its own."""

    async def locked(member: etcd.Member) -> None:
        async with member.client() as client:
            key, lease = str(threading.get_ident()).encode(), await client.lease(30)
            await etcd.lock(client, key, lease.id)
            await asyncio.sleep(0.02)
            await client.delete(key)

    with etcd.cluster() as (leader, follower, _):
        yield (lambda: asyncio.run(locked(follower))), leader.process.kill


def safely(rounds: int) -> list[Figure]:
    """Pairs that reach three servers before their answer: ours, Lua's with WAIT, and etcd's."""
    figures = {
        connections: (
            Figure(Section.FAILOVER, f"Acquires and releases a second, {connections} at a time"),
            Figure(Section.FAILOVER, f"All servers' CPU µs for each, {connections} at a time"),
        )
        for connections in (1, CONNECTIONS)
    }
    figures[CONNECTIONS][0].goals.append(Goal(ALL, "≥", 10, ETCD))
    with ExitStack() as stack:
        members = stack.enter_context(etcd.cluster())
        primary, *replicas = (
            stack.enter_context(testbed.server("semaphore.confirm all")) for _ in members
        )
        for replica in replicas:
            replica.follow(primary)
        commands.load_scripts(primary)
        wait = wire.command("WAIT", len(replicas), 0, reply=commands.INTEGER)
        lua = commands.npm_peer("lua")
        pairs = {
            ALL: commands.module("ours", ttl_ms=commands.USUAL_TTL_MS),
            LUA: commands.Pair(lua.acquire + wait, lua.refresh, lua.release + wait),
        }
        for connections, (rate, cpu) in figures.items():
            for subject in interleave([ALL, LUA, ETCD], rounds):
                if subject == ETCD:
                    pids = [member.process.pid for member in members]
                    before_s = _cpu_s(pids)
                    count = asyncio.run(_etcd_pairs(members[0], connections))
                else:
                    pids = [server.pid for server in (primary, *replicas)]
                    before_s = _cpu_s(pids)
                    count = _redis_pairs(primary, pairs[subject], connections)
                rate.add(subject, count / WINDOW_S)
                cpu.add(subject, (_cpu_s(pids) - before_s) * 1e6 / count)
    return [figure for both in figures.values() for figure in both]


def _cpu_s(pids: list[int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def _redis_pairs(server: testbed.Server, pair: commands.Pair, connections: int) -> int:
    with ExitStack() as stack:
        wires = [stack.enter_context(closing(wire.Wire(server))) for _ in range(connections)]
        count, until = 0, time.monotonic() + WINDOW_S
        while time.monotonic() < until:
            wire.all_at_once(wires, pair.acquire)
            wire.all_at_once(wires, pair.release)
            count += connections
    return count


async def _etcd_pairs(leader: etcd.Member, tasks: int) -> int:
    async def cycle(key: bytes) -> int:
        count = 0
        while time.monotonic() < until:
            with suppress(aetcd.ConnectionTimeoutError):
                count += await etcd.lock(client, key, lease.id)
                await client.delete(key)
        return count

    async with leader.client() as client:
        lease, until = await client.lease(30), time.monotonic() + WINDOW_S
        return sum(await asyncio.gather(*(cycle(b"%d" % task) for task in range(tasks))))
