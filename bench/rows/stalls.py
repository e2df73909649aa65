"""The longest that one event keeps the server from its other clients."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import testbed

from .. import commands, inbox, turns, wire
from ..figures import MODULE, TURN, Figure, Goal, Section, fewer, interleave

NAME = commands.name_of("stall")
PARKED = 15_000
MILLION = 1_000_000
# Long enough for the module's periodic check of its queues, and for the work that it finds.
AFTERMATH_S = 0.5

# An event prepares the server, restarts the watch, and returns when its work is done.
Event = Callable[[turns.Watch], None]


def stalls(rounds: int) -> list[Figure]:
    """The longest turn of the event loop with many bound leases, parked calls or holders."""
    events: dict[str, Event] = {
        "120,000 `BIND` grants, and their connection closes": _bind,
        "15,000 parked calls: `SEM.RESET`": partial(_answer_parked, "reset"),
        "15,000 parked calls: `SEM.UNSETLIMIT`": partial(_answer_parked, "unset"),
        "15,000 parked calls time out": partial(_answer_parked, "time out"),
        "15,000 parked calls are admitted": partial(_answer_parked, "admit"),
        "An outside `ZREM` among 1,000,000 weighted holders": _remove_from_outside,
        "The keys of 100,000 dead holders expire": _abandon,
    }
    return _measure(events, fewer(rounds))


def flood(rounds: int) -> list[Figure]:
    """1,000,000 inbox waits: their memory, and the longest turn as they come and as they end."""
    memory = Figure(Section.MEMORY, "Memory per inbox wait: 1,000,000 of them, bytes")
    memory.goals.append(Goal(MODULE, "≤", 400))
    events: dict[str, Event] = {
        "1,000,000 inbox waits arrive": partial(_arrive, memory),
        "1,000,000 inbox waits time out": _time_out,
        "1,000,000 inbox waits: the inbox closes": _close,
        "1,000,000 inbox waits are admitted": _admit,
    }
    # A round takes a minute.
    return [*_measure(events, fewer(fewer(rounds))), memory]


def _measure(events: dict[str, Event], rounds: int) -> list[Figure]:
    figures = {title: Figure(Section.STALLS, title, [Goal(TURN, "≤", 5)]) for title in events}
    for title in interleave(events, rounds):
        with turns.watched(f"maxclients {PARKED + 100}") as watch:
            events[title](watch)
            figures[title].add(TURN, watch.longest_ms())
    return list(figures.values())


def _bind(watch: turns.Watch) -> None:
    watch.restart()
    wire.run(watch.server, commands.module(NAME, "BIND").acquire, range(120_000))
    _wait_for_none(watch.server, "bound_leases")


def _answer_parked(how: str, watch: turns.Watch) -> None:
    trigger, answer = {
        "reset": (("SEM.RESET", NAME), rb"-UNBLOCKED .*\r\n"),
        "unset": (("SEM.UNSETLIMIT", NAME), rb"-SEMNOLIMIT .*\r\n"),
        "admit": (("SEM.SETLIMIT", NAME, str(PARKED)), commands.GRANT),
        "time out": ((), rb"[$*]-1\r\n"),
    }[how]
    with ExitStack() as stack:
        _call(watch.server, "SEM.SETLIMIT", NAME, "0")
        started = time.monotonic()
        waiters = [stack.enter_context(closing(wire.Wire(watch.server))) for _ in range(PARKED)]
        # Parking takes about as long as connecting.
        block_ms = 0 if trigger else round((time.monotonic() - started) * 3_000) + 1_000
        wait = wire.command(
            "SEM.ACQUIRE", NAME, "OWNER", commands.OWNER, "BLOCK", block_ms, reply=answer
        )
        for number, waiter in enumerate(waiters):
            waiter.park(wait.numbered(number))
        wire.wait_blocked(watch.server, PARKED)
        watch.restart()
        if trigger:
            _call(watch.server, *trigger)
        else:
            _sleep_frozen(watch.server, block_ms / 1000)
        for waiter in waiters:
            waiter.expect(answer)
        # Thousands of connections that close at once are a stall of the server's own.
        watch.stop()


def _remove_from_outside(watch: turns.Watch) -> None:
    pair = commands.module(NAME, "PERMITS", "3", limit=3 * MILLION)
    wire.run(watch.server, pair.acquire, range(MILLION))
    watch.restart()
    removal = wire.command("ZREM", f"{NAME}:owners", commands.OWNER, reply=commands.ONE)
    wire.run(watch.server, removal, [0])
    # The newcomer fits only once the module has found what the removed lease weighed.
    newcomer = commands.module(NAME, "PERMITS", "3", "BLOCK", "0", limit=3 * MILLION)
    wire.run(watch.server, newcomer.acquire, [MILLION])
    time.sleep(AFTERMATH_S)


def _abandon(watch: turns.Watch) -> None:
    wire.run(watch.server, commands.module(NAME, ttl_ms=5_000).acquire, range(100_000))
    with wire.client(watch.server) as observer:
        if observer.zcard(f"{NAME}:owners") != 100_000:
            raise RuntimeError("leases lapsed before all were granted: the machine is too busy")
        watch.restart()
        testbed.wait_until("the keys are gone", lambda: not observer.exists(NAME, f"{NAME}:owners"))


def _arrive(memory: Figure, watch: turns.Watch) -> None:
    with wire.client(watch.server) as observer:
        before = observer.info("memory")["used_memory"]
        watch.restart()
        with closing(_full_inbox(watch.server)) as listener:
            memory.add(MODULE, (observer.info("memory")["used_memory"] - before) / MILLION)
            listener.run(wire.Exchange(inbox.wait(NAME).request, rb"-SEMFULL .*\r\n"), [MILLION])
            watch.stop()


def _time_out(watch: turns.Watch) -> None:
    _call(watch.server, "SEM.SETLIMIT", NAME, "0")
    step = MILLION // 100
    with closing(inbox.Inbox(watch.server)) as listener:
        # A trial with a tenth of them tells how far off their common deadline has to be.
        started = time.monotonic()
        listener.fill(inbox.wait(NAME), range(MILLION // 10))
        ahead_s = 25 * (time.monotonic() - started)
        _call(watch.server, "SEM.RESET", NAME)
        listener.drain(b"failed", MILLION // 10)
        ends = time.monotonic() + ahead_s
        for start in range(0, MILLION, step):
            block_ms = round((ends - time.monotonic()) * 1000)
            listener.fill(inbox.wait(NAME, block_ms=block_ms), range(start, start + step))
        watch.restart()
        listener.drain(b"refused", MILLION)


def _close(watch: turns.Watch) -> None:
    with closing(_full_inbox(watch.server)):
        watch.restart()
    _wait_for_none(watch.server, "waiters")
    time.sleep(AFTERMATH_S)


def _admit(watch: turns.Watch) -> None:
    with closing(_full_inbox(watch.server)) as listener:
        watch.restart()
        _call(watch.server, "SEM.SETLIMIT", NAME, str(2 * MILLION))
        listener.drain(b"granted", MILLION)
        watch.stop()


def _full_inbox(server: testbed.Server) -> inbox.Inbox:
    _call(server, "SEM.SETLIMIT", NAME, "0")
    listener = inbox.Inbox(server)
    listener.fill(inbox.wait(NAME), range(MILLION))
    return listener


def _call(server: testbed.Server, *words: str) -> None:
    wire.run(server, wire.command(*words, reply=commands.INTEGER), [0])


def _sleep_frozen(server: testbed.Server, seconds: float) -> None:
    """The server then finds at once all that came due meanwhile."""
    server.freeze()
    time.sleep(seconds)
    server.thaw()


def _wait_for_none(server: testbed.Server, field: str) -> None:
    with wire.client(server) as observer:
        testbed.wait_until(
            f"no {field} are left", lambda: observer.info("semaphore")[f"semaphore_{field}"] == 0
        )
