"""What it costs the server to keep watch over waiters while nothing happens."""

from contextlib import ExitStack, closing

import testbed

from .. import commands, wire
from ..figures import FLOOR, MODULE, Figure, Goal, Section, interleave
from ..meters import core_percent

SEMAPHORES = 5_000
WINDOW_S = 1.0


def quiet(rounds: int) -> list[Figure]:
    """5,000 semaphores, each with a waiter, beside as many clients in BLPOP."""
    figure = Figure(Section.IDLE, "5,000 semaphores, each with a waiter, % of a core")
    figure.goals.append(Goal(MODULE, "<", 2))
    name = commands.name_of(wire.NUMBER)
    waits = {
        MODULE: wire.command("SEM.ACQUIRE", name, "LIMIT", 1, "BLOCK", 0, reply=b""),
        FLOOR: wire.command("BLPOP", name, 0, reply=b""),
    }
    with ExitStack() as stack:
        servers = {subject: stack.enter_context(testbed.server()) for subject in waits}
        wire.run(servers[MODULE], commands.module(name, limit=1).acquire, range(SEMAPHORES))
        for subject, server in servers.items():
            for number in range(SEMAPHORES):
                waiter = stack.enter_context(closing(wire.Wire(server)))
                waiter.park(waits[subject].numbered(number))
        for subject in interleave(servers, rounds):
            wire.wait_blocked(servers[subject], SEMAPHORES)
            figure.add(subject, core_percent(servers[subject], WINDOW_S))
    return [figure]
