"""The longest that the server is kept busy after 100,000 leases lapse beside live ones."""

import itertools
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass

from .. import commands, turns, wire
from ..figures import TURN, Figure, Goal, Section, fewer, interleave

LEASES = 100_000
NAME = commands.name_of("lapse")
MAX_STEPS = 5_000


@dataclass(frozen=True)
class Case:
    kind: str
    live: int
    waiter: bool


# The module copies a few survivors to new keys, but purges in batches beside many.
CASES = list(
    itertools.starmap(Case, itertools.product(commands.LEASE_KINDS, (1, 1_000), (False, True)))
)


@dataclass(frozen=True)
class Backlog:
    """A server that stays frozen until its leases are over, so that it finds them all at once."""

    case: Case
    watch: turns.Watch
    waiter: wire.Wire | None
    over_at: float


def lapse(rounds: int) -> list[Figure]:
    """100,000 leases lapse at once: the longest turn in any of twelve cases."""
    figure = Figure(Section.STALLS, "100,000 leases lapse at once", [Goal(TURN, "≤", 5)])
    ttl_ms = _ttl_that_outlasts_filling()
    for _ in range(fewer(rounds)):
        with ExitStack() as stack:
            backlogs = [_prepare(stack, case, ttl_ms) for case in interleave(CASES, 1)]
            figure.add(TURN, max(map(_longest_ms, backlogs)))
    return [figure]


def _ttl_that_outlasts_filling() -> int:
    with wire.server() as server:
        started = time.monotonic()
        wire.run(server, commands.module(NAME, "SLOT").acquire, range(LEASES))
        return max(4_000, round((time.monotonic() - started) * 4_000))


def _prepare(stack: ExitStack, case: Case, ttl_ms: int) -> Backlog:
    watch = stack.enter_context(turns.watched())
    server, options = watch.server, commands.LEASE_KINDS[case.kind]
    wire.run(server, commands.module(NAME).acquire, range(LEASES + 1, LEASES + 1 + case.live))
    wire.run(server, commands.module(NAME, *options, ttl_ms=ttl_ms).acquire, range(LEASES))
    over_at = time.monotonic() + ttl_ms / 1000
    waiter = stack.enter_context(closing(wire.Wire(server))) if case.waiter else None
    if waiter:
        # It fits only once the lapsed leases are gone.
        wait = commands.module(NAME, *options, "BLOCK", "0", limit=case.live + 3).acquire
        waiter.park(wait.numbered(LEASES))
    with wire.client(server) as observer:
        if observer.zcount(f"{NAME}:owners", time.time() * 1000 + 100, "+inf") < LEASES + case.live:
            raise RuntimeError("leases lapsed before all were granted: the machine is too busy")
    watch.restart()
    server.freeze()
    return Backlog(case, watch, waiter, over_at)


def _longest_ms(backlog: Backlog) -> float:
    """Makes everyday calls until the backlog is purged."""
    time.sleep(max(0, backlog.over_at - time.monotonic()))
    server, live = backlog.watch.server, backlog.case.live
    calls = [
        ("SEM.STATUS", NAME, "FULL"),
        ("SEM.REFRESH", NAME, commands.OWNER.replace(wire.NUMBER, f"{LEASES + 1:08}")),
        # A low limit can't be judged without accounting for every lapsed lease.
        ("SEM.ACQUIRE", NAME, "LIMIT", str(live + 2), "OWNER", "newcomer", "SLOT"),
        ("SEM.RELEASE", NAME, "newcomer"),
    ]
    server.thaw()
    with wire.client(server) as caller:
        for call in itertools.islice(itertools.cycle(calls), MAX_STEPS):
            caller.execute_command(*call)
            if caller.zcard(f"{NAME}:owners") <= live + 2:
                if backlog.waiter:
                    backlog.waiter.expect(commands.GRANT)
                return backlog.watch.longest_ms()
    raise RuntimeError("the lapsed leases were never purged")
