"""The work that grows with the number of semaphores: its rate, its stalls and its cost at rest."""

import time
from contextlib import closing
from functools import partial

import testbed

from .. import commands, inbox, turns, wire
from ..figures import MODULE, TURN, Figure, Goal, Section, fewer, interleave
from ..meters import Instructions, core_percent

NAME = commands.name_of(wire.NUMBER)
LAPSING = 20_000
LAPSE_MS = 4_000
IDLE = 10_000
IDLE_WINDOW_S = 5
OTHER_COMMANDS = 2_000
# With this many queues the module subscribes to keyspace events.
WATCHED = 200


def wakeups(rounds: int) -> list[Figure]:
    """Leases lapse on 20,000 semaphores at once, and each has a waiter."""
    title = "Leases lapse on 20,000 semaphores at once: waiters granted per second"
    figure = Figure(Section.IDLE, title, [Goal(MODULE, "≥", 20_000)])
    for _ in range(fewer(rounds)):
        with wire.server() as server, closing(_queues(server, LAPSING, LAPSE_MS)) as listener:
            # A frozen server finds all the lapses at once.
            server.freeze()
            time.sleep(LAPSE_MS / 1000)
            started = time.monotonic()
            server.thaw()
            listener.drain(b"granted", LAPSING)
            figure.add(MODULE, LAPSING / (time.monotonic() - started))
    return [figure]


def queues(rounds: int) -> list[Figure]:
    """10,000 idle queues, beside ten writes a second."""
    title = "10,000 idle queues beside ten writes a second, % of a core"
    figure = Figure(Section.IDLE, title, [Goal(MODULE, "<", 2)])
    with wire.server() as server, closing(_queues(server, IDLE)) as listener:
        listener.send(wire.command("SEM.LISTEN", inbox.NAME, "BLOCK", 0, reply=b"").request)
        for _ in range(fewer(rounds)):
            figure.add(MODULE, core_percent(server, partial(_write_slowly, server)))
    return [figure]


def watching(rounds: int) -> list[Figure]:
    """What the keyspace events add to other commands, once there have been 200 queues."""
    exchanges = {
        "`SET` and `GET`": wire.command("SET", "other", 1, reply=commands.OK)
        + wire.command("GET", "other", reply=rb"\$1\r\n1\r\n"),
        "`ZINCRBY`": wire.command("ZINCRBY", "others", 0, "a", reply=rb"\$1\r\n0\r\n"),
    }
    meter, figures = Instructions(), []
    for title, exchange in exchanges.items():
        figure = Figure(Section.SERVER, f"{title}: instructions added by keyspace events, %")
        with meter.server() as server:
            work = partial(wire.run, server, exchange, range(OTHER_COMMANDS))
            # Keys with a TTL slow every lookup down a little, so the holders come first.
            wire.run(server, commands.module(NAME, limit=1).acquire, range(WATCHED))
            work()
            before = meter.cost(server, f"{title} unwatched", work)
            with closing(inbox.Inbox(server)) as listener:
                listener.run(_wait_as("waiter"), range(WATCHED))
            with wire.client(server) as observer:
                testbed.wait_until(
                    "the waits end", lambda: not observer.info("semaphore")["semaphore_waiters"]
                )
            after = meter.cost(server, f"{title} watched", work)
        figure.add(MODULE, 100 * (after - before) / before)
        figures.append(figure)
    return figures


def listings(rounds: int) -> list[Figure]:
    """The longest turn of the commands whose work could grow with what the server holds."""
    events = {
        "`SEM.LISTEN COUNT 10000`, with 16 names a grant": _listen,
        "`SEM.QUEUES COUNT 10000` among 100,000 queues": _list_queues,
        "`SEM.STATUS OWNER` for the last of 200,000 groups": _find_position,
        "`SEM.CLEANUP` of 100,000 lapsed leases beside as many live": _clean_up,
    }
    figures = {title: Figure(Section.STALLS, title, [Goal(TURN, "≤", 10)]) for title in events}
    for title in interleave(events, fewer(rounds)):
        with turns.watched() as watch:
            events[title](watch)
            figures[title].add(TURN, watch.longest_ms())
    return list(figures.values())


def _queues(server: testbed.Server, count: int, ttl_ms: int = commands.HOUR_MS) -> inbox.Inbox:
    """Gives that many semaphores a holder and a waiter each."""
    hold = ("SEM.ACQUIRE", NAME, "LIMIT", 1, "TTL", ttl_ms)
    listener = inbox.Inbox(server)
    listener.fill(wire.command(*hold, reply=commands.GRANT) + _wait_as("waiter"), range(count))
    return listener


def _wait_as(owner: str) -> wire.Exchange:
    options = ("LIMIT", 1, "OWNER", owner, "BLOCK", 0, "INBOX", inbox.NAME)
    return wire.command("SEM.ACQUIRE", NAME, *options, reply=rb"\+WAITING\r\n")


def _write_slowly(server: testbed.Server) -> None:
    with wire.client(server) as writer:
        for number in range(10 * IDLE_WINDOW_S):
            writer.zadd("other", {"member": number})
            time.sleep(0.1)


def _listen(watch: turns.Watch) -> None:
    names, waits = [commands.name_of(str(number)) for number in range(16)], 10_000
    options = ("LIMIT", waits, "OWNER", commands.OWNER, "BLOCK", 0, "INBOX", inbox.NAME)
    wait = wire.command("SEM.MACQUIRE", len(names), *names, *options, reply=rb"\+WAITING\r\n")
    with wire.client(watch.server) as operator, closing(inbox.Inbox(watch.server)) as listener:
        operator.execute_command("SEM.SETLIMIT", names[0], 0)
        listener.fill(wait, range(waits))
        operator.execute_command("SEM.UNSETLIMIT", names[0])
        testbed.wait_until(
            "all are granted", lambda: operator.info("semaphore")["semaphore_inbox_events"] == waits
        )
        watch.restart()
        listener.drain(b"granted", waits, "COUNT", str(waits))
        watch.stop()


def _list_queues(watch: turns.Watch) -> None:
    with wire.client(watch.server) as operator, closing(_queues(watch.server, 100_000)):
        watch.restart()
        if len(operator.execute_command("SEM.QUEUES", "COUNT", 10_000)) != 10_000:
            raise RuntimeError("SEM.QUEUES left queues out")
        watch.stop()


def _find_position(watch: turns.Watch) -> None:
    name, groups = commands.name_of("groups"), 200_000
    last = commands.OWNER.replace(wire.NUMBER, f"{groups - 1:08}")
    with wire.client(watch.server) as operator, closing(inbox.Inbox(watch.server)) as listener:
        operator.execute_command("SEM.SETLIMIT", name, 0)
        listener.fill(inbox.wait(name, "GROUP", wire.NUMBER), range(groups))
        watch.restart()
        status = operator.execute_command("SEM.STATUS", name, "OWNER", last)
        if status[status.index(b"position") + 1] != groups:
            raise RuntimeError("the last group's waiter is not last")
        watch.stop()


def _clean_up(watch: turns.Watch) -> None:
    name, leases = commands.name_of("cleanup"), 100_000
    wire.run(watch.server, commands.module(name).acquire, range(2 * leases))
    lapse = wire.command("ZADD", f"{name}:owners", 1, commands.OWNER, reply=rb":0\r\n")
    wire.run(watch.server, lapse, range(leases))
    with wire.client(watch.server) as operator:
        watch.restart()
        if operator.execute_command("SEM.CLEANUP", name) != leases:
            raise RuntimeError("the cleanup missed lapsed leases")
        watch.stop()
