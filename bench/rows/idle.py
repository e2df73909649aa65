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
LAST_TTL_MS = 2_000


def quiet(rounds: int) -> list[Figure]:
    """5,000 semaphores, each with a waiter, beside as many clients in BLPOP."""
    figure = Figure(Section.IDLE, "5,000 semaphores, each with a waiter, % of a core")
    figure.goals.append(Goal(MODULE, "<", 2))
    busy = Figure(Section.IDLE, "The same beside 100 writes a second to another key, % of a core")
    refusing = Figure(Section.IDLE, "The same while `min-replicas-to-write` refuses, % of a core")
    refusing.goals.append(Goal(MODULE, "<", 2))
    name = commands.name_of(wire.NUMBER)
    waits = {
        MODULE: wire.command("SEM.ACQUIRE", name, "LIMIT", 1, "BLOCK", 0, reply=b""),
        FLOOR: wire.command("BLPOP", name, 0, reply=b""),
    }
    with ExitStack() as stack:
        servers = {subject: stack.enter_context(wire.server()) for subject in waits}
        wire.run(servers[MODULE], commands.module(name, limit=1).acquire, range(SEMAPHORES))
        for subject, server in servers.items():
            for number in range(SEMAPHORES):
                waiter = stack.enter_context(closing(wire.Wire(server)))
                waiter.park(waits[subject].numbered(number))
        for subject in interleave(servers, rounds):
            wire.wait_blocked(servers[subject], SEMAPHORES)
            figure.add(subject, core_percent(servers[subject], partial(time.sleep, WINDOW_S)))
            busy.add(subject, core_percent(servers[subject], partial(_write, servers[subject])))
        # The holders' leases end while nothing may be written, so every waiter is due a grant.
        shorten = wire.command(
            "SEM.REFRESH", name, commands.OWNER, "TTL", LAST_TTL_MS, reply=commands.INTEGER
        )
        wire.run(servers[MODULE], shorten, range(SEMAPHORES))
        for server in servers.values():
            with wire.client(server) as operator:
                operator.config_set("min-replicas-to-write", 1)
        time.sleep(LAST_TTL_MS / 1000 + WINDOW_S)
        for subject in interleave(servers, rounds):
            wire.wait_blocked(servers[subject], SEMAPHORES)
            refusing.add(subject, core_percent(servers[subject], partial(time.sleep, WINDOW_S)))
    return [figure, busy, refusing]


def _write(server: testbed.Server) -> None:
    with wire.client(server) as writer:
        for number in range(WRITES):
            writer.set("other", number)
            time.sleep(WINDOW_S / WRITES)
