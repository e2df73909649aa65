"""What it costs the server to keep watch over waiters while nothing happens."""

import time
from contextlib import ExitStack, closing
from functools import partial

import testbed

from .. import commands, wire
from ..figures import FLOOR, MODULE, Figure, Goal, Section, interleave
from ..meters import core_percent

SEMAPHORES = 5_000
WINDOW_S = 1.0
WRITES = 100


def quiet(rounds: int) -> list[Figure]:
    """5,000 semaphores, each with a waiter, beside as many clients in BLPOP."""
    figure = Figure(Section.IDLE, "5,000 semaphores, each with a waiter, % of a core")
    figure.goals.append(Goal(MODULE, "<", 2))
    busy = Figure(Section.IDLE, "The same beside 100 writes a second to another key, % of a core")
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
            figure.add(subject, core_percent(servers[subject], partial(time.sleep, WINDOW_S)))
            busy.add(subject, core_percent(servers[subject], partial(_write, servers[subject])))
    return [figure, busy]


def _write(server: testbed.Server) -> None:
    with wire.client(server) as writer:
        for number in range(WRITES):
            writer.set("other", number)
            time.sleep(WINDOW_S / WRITES)
