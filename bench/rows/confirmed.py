"""What confirmation costs, with a disk that syncs in 2 ms and a replica that is 1 ms away."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial

import testbed

from .. import commands, wire
from ..drivers import launch
from ..figures import LONG, ORDINARY, OURS_NODE, Figure, Goal, Section, fewer, interleave
from ..meters import Instructions

# With this grace period a lease is long at 12 s, so that one which is not refreshed soon shows.
GRACE = "semaphore.failover-grace 10000"
TTLS_MS = {ORDINARY: 9_000, LONG: 12_000}
LEASES = 50_000
TASKS = 1_000
PAIRS = 500


@contextmanager
def with_replica(starting: AbstractContextManager[testbed.Server]) -> Iterator[testbed.Server]:
    with (
        starting as primary,
        testbed.server() as replica,
        testbed.proxy(primary.port) as link,
        wire.client(replica) as operator,
    ):
        link.delay(1)
        operator.replicaof(testbed.HOST, link.port)
        with wire.client(primary) as observer:
            testbed.wait_until(
                "the replica is in sync",
                lambda: observer.info("semaphore")["semaphore_replicas_in_sync"] == 1,
            )
        replica.catch_up(primary)
        yield primary


def keeping(rounds: int) -> list[Figure]:
    """Long leases through our client: how many of 50,000 are lost, and pairs by 1,000 tasks."""
    lost = Figure(Section.LONG, f"Lost of {LEASES:,} in one client", [Goal(LONG, "≤", 0)])
    pairs = Figure(
        Section.LONG,
        f"Acquires and releases a second, {TASKS:,} tasks of our Node.js client",
        [Goal(LONG, "≥", 0.5, ORDINARY)],
    )
    for kind in interleave(TTLS_MS, rounds):
        pairs.add(kind, _drive("tasks", TASKS, TTLS_MS[kind], hold_ms=2_000))
    for _ in range(fewer(rounds)):
        lost.add(LONG, _drive("many", LEASES, TTLS_MS[LONG], hold_ms=15_000))
    return [pairs, lost]


def _drive(kind: str, count: int, ttl_ms: int, hold_ms: int) -> float:
    scenario = {"kind": kind, "count": count, "limit": count, "ttl_ms": ttl_ms, "hold_ms": hold_ms}
    with (
        with_replica(testbed.server_on_slow_disk(GRACE)) as server,
        launch.application(OURS_NODE, server, **scenario) as driver,
    ):
        driver.start()
        return float(driver.results()[1])


def confirmation(rounds: int) -> list[Figure]:
    """The primary's instructions for a pair that must be confirmed, at 1 and 50 connections."""
    meter, figures = Instructions(), []
    with with_replica(meter.server(GRACE, slow_disk=True)) as server:
        for connections, most in ((1, 2.0), (50, 1.3)):
            title = f"Acquire and release by {connections} at a time: {meter.unit}"
            figure = Figure(Section.LONG, title, [Goal(LONG, "≤", most, ORDINARY)])
            with ExitStack() as stack:
                opened = (closing(wire.Wire(server)) for _ in range(connections))
                wires = [stack.enter_context(connection) for connection in opened]
                for kind, ttl_ms in TTLS_MS.items():
                    pair = commands.module(commands.name_of(kind), ttl_ms=ttl_ms)
                    work = partial(_cycle, wires, pair)
                    figure.add(kind, meter.cost(server, f"{title} {kind}", work) / PAIRS)
            figures.append(figure)
    return figures


def _cycle(wires: list[wire.Wire], pair: commands.Pair) -> None:
    for _ in range(PAIRS // len(wires)):
        wire.all_at_once(wires, pair.acquire)
        wire.all_at_once(wires, pair.release)
