"""The longest that the server is kept busy after 100,000 leases lapse beside live ones."""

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
class Case:
    kind: str
    live: int
    waiter: bool = False
    cleanup: bool = False

    @property
    def title(self) -> str:
        how = "one `SEM.CLEANUP`" if self.cleanup else "a waiter" if self.waiter else "no waiter"
        return f"Lapse of {self.kind} leases beside {self.live:,} live, {how}, CPU ms"


# The module copies a few survivors to new keys, but purges in batches beside many.
LIVE_COUNTS = (1, 1_000)
EVERYDAY = [
    Case(kind, live, waiter)
    for live, kind, waiter in itertools.product(LIVE_COUNTS, commands.LEASE_KINDS, (False, True))
]
CLEANUPS = [Case("plain", live, cleanup=True) for live in LIVE_COUNTS]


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
    goals = [Goal(COMMAND, "≤", 5), Goal(TIMERS, "≤", 5)]
    figures = {case: Figure(Section.LAPSE, case.title, goals) for case in EVERYDAY}
    figures |= {case: Figure(Section.LAPSE, case.title) for case in CLEANUPS}
    ttl_ms = _ttl_that_outlasts_filling()
    for _ in range(fewer(rounds)):
        with ExitStack() as stack:
            backlogs = {case: _prepare(stack, case, ttl_ms) for case in interleave(figures, 1)}
            for case in interleave(figures, 1):
                command_ms, timers_ms = _longest_ms(case, backlogs[case])
                figures[case].add(COMMAND, command_ms)
                figures[case].add(TIMERS, timers_ms)
    return list(figures.values())


def _calls(case: Case, token: int) -> list[Words]:
    if case.cleanup:
        return [("SEM.CLEANUP", NAME)]
    return [
        ("SEM.STATUS", NAME, "FULL"),
        ("SEM.CHECK", NAME, LIVE, token),
        ("SEM.REFRESH", NAME, LIVE),
        # A low limit can't be judged without accounting for every lapsed lease.
        ("SEM.ACQUIRE", NAME, "LIMIT", case.live + 2, "OWNER", "newcomer", "SLOT"),
        ("SEM.RELEASE", NAME, "newcomer"),
    ]


def _ttl_that_outlasts_filling() -> int:
    with testbed.server() as server:
        started = time.monotonic()
        wire.run(server, commands.module(NAME, "SLOT").acquire, range(LEASES))
        return max(4_000, round((time.monotonic() - started) * 4_000))


def _prepare(stack: ExitStack, case: Case, ttl_ms: int) -> Backlog:
    # A blocked client times out only when the event loop turns, so it must turn often.
    server = stack.enter_context(testbed.server("hz 500"))
    probe = redis.Connection(testbed.HOST, server.port, protocol=2, socket_timeout=60)
    stack.callback(probe.disconnect)
    probe.send_command("SEM.ACQUIRE", NAME, "LIMIT", 1, "OWNER", LIVE, "TTL", commands.HOUR_MS)
    token = probe.read_response()[3]
    wire.run(server, commands.module(NAME).acquire, range(LEASES + 1, LEASES + case.live))

    options = commands.LEASE_KINDS[case.kind]
    wire.run(server, commands.module(NAME, *options, ttl_ms=ttl_ms).acquire, range(LEASES))
    over_at = time.monotonic() + ttl_ms / 1000
    waiter = stack.enter_context(closing(wire.Wire(server))) if case.waiter else None
    if waiter:
        # It fits only once the lapsed leases are gone.
        wait = commands.module(NAME, *options, "BLOCK", "0", limit=case.live + 3).acquire
        waiter.park(wait.numbered(LEASES))
    probe.send_command("ZCOUNT", f"{NAME}:owners", round(time.time() * 1000) + 100, "+inf")
    if probe.read_response() != LEASES + case.live:
        raise RuntimeError("leases lapsed before all were granted: the machine is too busy")
    probe.send_command("INFO", "cpu")
    cpu_ms = _cpu_ms(probe.read_response())
    server.freeze()
    return Backlog(server, probe, waiter, token, over_at, cpu_ms)


def _longest_ms(case: Case, backlog: Backlog) -> tuple[float, float]:
    """The most CPU that one call took, and the most between two, until the backlog is purged."""
    time.sleep(max(0, backlog.over_at - time.monotonic()))
    probe, steps = backlog.probe, _steps(backlog.probe, _calls(case, backlog.token))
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
        if owners <= case.live + 2:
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
    """Of the main thread alone: memory that is freed in the background holds up no client."""
    system, user = re.findall(rb"used_cpu_(?:sys|user)_main_thread:([\d.]+)", info)
    return (float(system) + float(user)) * 1000
