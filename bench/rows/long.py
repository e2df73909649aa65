"""What a lease pays for the disk and the replicas when it is longer than the grace period."""

import statistics
import time
from contextlib import ExitStack, closing

import testbed

from .. import commands, wire
from ..figures import LONG, ORDINARY, Figure, Section, interleave

TTLS_MS = {ORDINARY: commands.USUAL_TTL_MS, LONG: commands.HOUR_MS}
CONNECTIONS = 50
WINDOW_S = 0.5


def long(rounds: int) -> list[Figure]:
    """A long lease against an ordinary one: latency and throughput, alone and with a replica."""
    # These servers keep the default grace period, which makes an hour long.
    with testbed.server() as primary, testbed.server() as follower:
        figures = _measure("No replica", primary, rounds)
        follower.follow(primary)
        return figures + _measure("One replica", primary, rounds)


def _measure(where: str, server: testbed.Server, rounds: int) -> list[Figure]:
    latency = Figure(Section.LONG, f"{where}: median time for an acquire, ms")
    one = Figure(Section.LONG, f"{where}: acquires and releases a second, 1 connection")
    many = Figure(Section.LONG, f"{where}: acquires and releases a second, 50 connections")
    with ExitStack() as stack:
        wires = [stack.enter_context(closing(wire.Wire(server))) for _ in range(CONNECTIONS)]
        for kind in interleave(TTLS_MS, rounds):
            pair = commands.module(commands.name_of(kind), ttl_ms=TTLS_MS[kind])
            acquires_s, pairs_per_s = _cycle(wires[:1], pair)
            latency.add(kind, statistics.median(acquires_s) * 1000)
            one.add(kind, pairs_per_s)
            many.add(kind, _cycle(wires, pair)[1])
    return [latency, one, many]


def _cycle(wires: list[wire.Wire], pair: commands.Pair) -> tuple[list[float], float]:
    """All acquire, then all release, again and again: each acquire's time, and the pairs' rate."""
    acquires_s, started = [], time.monotonic()
    while (asked := time.monotonic()) < started + WINDOW_S:
        wire.all_at_once(wires, pair.acquire)
        acquires_s.append(time.monotonic() - asked)
        wire.all_at_once(wires, pair.release)
    return acquires_s, len(acquires_s) * len(wires) / (asked - started)
