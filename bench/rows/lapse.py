"""The longest that the server is kept busy after 100,000 leases lapse beside a live one."""

import itertools
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import redis
import testbed

from .. import commands, wire
from ..figures import Figure, Goal, Section, fewer, interleave

LEASES = 100_000
NAME = commands.name_of("lapse")
LIVE = "live"
COMMAND = "longest command"
TIMERS = "longest between commands"
MAX_STEPS = 5_000
# Steps that wait in the server's input, so that it never has to wait for this process.
STEPS_AHEAD = 100

Words = tuple[str | int, ...]


@dataclass(frozen=True)
class Backlog:
    """A server that stays frozen until its leases are over, so that it finds them all at once."""

    server: testbed.Server
    probe: redis.Connection
    waiter: wire.Wire | None
    token: int
    over_at: float
    frozen_at_cpu_ms: float


def lapse(rounds: int) -> list[Figure]:
    """100,000 leases lapse at once: the longest command, and the longest run of timers."""
    figures = {}
    for kind, waiting in itertools.product(commands.LEASE_KINDS, (False, True)):
        title = f"{kind.capitalize()} leases, {'a' if waiting else 'no'} waiter, CPU ms"
        goals = [Goal(COMMAND, "≤", 5), Goal(TIMERS, "≤", 5)]
        figures[kind, waiting] = Figure(Section.LAPSE, title, goals)
    cleanup = Figure(Section.LAPSE, "Plain leases, all purged by one `SEM.CLEANUP`, CPU ms")

    ttl_ms = _ttl_that_outlasts_filling()
    for _ in range(fewer(rounds)):
        with ExitStack() as stack:
            backlogs = {case: _prepare(stack, *case, ttl_ms) for case in interleave(figures, 1)}
            untouched = _prepare(stack, "plain", False, ttl_ms)
            for case, backlog in backlogs.items():
                command_ms, timers_ms = _longest_ms(backlog, _everyday_calls(backlog.token))
                figures[case].add(COMMAND, command_ms)
                figures[case].add(TIMERS, timers_ms)
            cleanup.add(COMMAND, _longest_ms(untouched, [("SEM.CLEANUP", NAME)])[0])
    return [*figures.values(), cleanup]


def _everyday_calls(token: int) -> list[Words]:
    return [
        ("SEM.STATUS", NAME, "FULL"),
        ("SEM.CHECK", NAME, LIVE, token),
        ("SEM.REFRESH", NAME, LIVE),
        # A low limit can't be judged without accounting for every lapsed lease.
        ("SEM.ACQUIRE", NAME, "LIMIT", 3, "OWNER", "newcomer", "SLOT"),
        ("SEM.RELEASE", NAME, "newcomer"),
    ]


def _ttl_that_outlasts_filling() -> int:
    with testbed.server() as server:
        started = time.monotonic()
        wire.run(server, commands.module(NAME, "SLOT").acquire, range(LEASES))
        return max(4_000, round((time.monotonic() - started) * 4_000))


def _prepare(stack: ExitStack, kind: str, waiting: bool, ttl_ms: int) -> Backlog:
    # A blocked client times out only when the event loop turns, so it must turn often.
    server = stack.enter_context(testbed.server("hz 500"))
    probe = redis.Connection(testbed.HOST, server.port, protocol=2, socket_timeout=60)
    stack.callback(probe.disconnect)
    probe.send_command("SEM.ACQUIRE", NAME, "LIMIT", 1, "OWNER", LIVE, "TTL", commands.TTL_MS)
    token = probe.read_response()[3]

    options = commands.LEASE_KINDS[kind]
    wire.run(server, commands.module(NAME, *options, ttl_ms=ttl_ms).acquire, range(LEASES))
    over_at = time.monotonic() + ttl_ms / 1000
    waiter = stack.enter_context(closing(wire.Wire(server))) if waiting else None
    if waiter:
        # It fits only once all the leases are gone.
        waiter.park(commands.module(NAME, *options, "BLOCK", "0", limit=4).acquire.numbered(LEASES))
    probe.send_command("ZCOUNT", f"{NAME}:owners", round(time.time() * 1000) + 100, "+inf")
    if probe.read_response() != LEASES + 1:
        raise RuntimeError("leases lapsed before all were granted: the machine is too busy")
    probe.send_command("INFO", "cpu")
    cpu_ms = _cpu_ms(probe.read_response())
    server.freeze()
    return Backlog(server, probe, waiter, token, over_at, cpu_ms)


def _longest_ms(backlog: Backlog, calls: list[Words]) -> tuple[float, float]:
    """The most CPU that one call took, and the most between two, until the backlog is purged."""
    time.sleep(max(0, backlog.over_at - time.monotonic()))
    probe, steps = backlog.probe, _steps(backlog.probe, calls)
    for step in itertools.islice(steps, STEPS_AHEAD):
        probe.send_packed_command(step, check_health=False)
    last_ms = backlog.frozen_at_cpu_ms
    backlog.server.thaw()

    in_calls, between = [], []
    for step in itertools.islice(steps, MAX_STEPS):
        before, _, after, owners, _ = (probe.read_response() for _ in range(5))
        between.append(_cpu_ms(before) - last_ms)
        last_ms = _cpu_ms(after)
        in_calls.append(last_ms - _cpu_ms(before))
        if owners <= 3:
            if backlog.waiter:
                backlog.waiter.expect(commands.GRANT)
            backlog.server.kill()
            return max(in_calls), max(between)
        probe.send_packed_command(step, check_health=False)
    raise RuntimeError("the lapsed leases were never purged")


def _steps(probe: redis.Connection, calls: list[Words]) -> Iterator[list[bytes]]:
    """Each reads the CPU clock round one call, then blocks for a moment to let the timers run."""
    clock = ("INFO", "cpu")
    pause = ("XREAD", "BLOCK", 1, "STREAMS", "nothing", "$")
    for call in itertools.cycle(calls):
        yield probe.pack_commands([clock, call, clock, ("ZCARD", f"{NAME}:owners"), pause])


def _cpu_ms(info: bytes) -> float:
    return sum(map(float, re.findall(rb"used_cpu_(?:sys|user):([\d.]+)", info))) * 1000
