"""Whether a call costs more among many holders, waiters or semaphores than among few."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import testbed

from .. import commands, inbox, wire
from ..figures import FEW, FLOOR, MANY, MODULE, PY, Figure, Goal, Section, interleave
from ..meters import METERS, CpuTime, Meter, SystemCalls
from .memory import bytes_each

PAIRS = 5_000
HAND_OFFS = 2_500


@dataclass(frozen=True)
class Case:
    server: testbed.Server
    # Does the work this many times, going on from where it left off.
    repeat: Callable[[int], None]


def holders(rounds: int) -> list[Figure]:
    """100 holders against 100,000, with plain, weighted and slotted leases."""
    figures = []
    for meter in METERS:
        with meter.server() as server:
            for kind, options in commands.LEASE_KINDS.items():
                cases = {}
                for size, count in {FEW: 100, MANY: 100_000}.items():
                    pair = commands.module(commands.name_of(f"{kind} {size}"), *options)
                    wire.run(server, pair.acquire, range(count))
                    # The oldest lease makes way, so that a slot from the middle is reused.
                    cases[size] = _cycle(server, pair.release + pair.acquire, range(count))
                title = f"100 and 100,000 {kind} holders: release and acquire"
                figures.append(_compare(title, cases, meter, PAIRS, rounds, within=3))
    return figures


def handoff(rounds: int) -> list[Figure]:
    """The hand-off to the next of 10 waiters against 10,000."""
    figures = []
    for meter in METERS:
        with ExitStack() as stack:
            cases = {}
            # The large ring comes first, or the small one's lease could lapse while it connects.
            for size, count in {MANY: 10_000, FEW: 10}.items():
                server = stack.enter_context(meter.server("maxclients 10100"))
                cases[size] = Case(server, _ring(stack, server, MODULE, count))
            title = "10 and 10,000 parked calls: hand-off"
            figures.append(_compare(title, cases, meter, HAND_OFFS, rounds, within=1.3))
    return figures


def syscalls(rounds: int) -> list[Figure]:
    """System calls for a hand-off between parked calls."""
    meter = SystemCalls()
    figure = Figure(Section.SERVER, f"Hand-off between parked calls: {meter.unit}")
    figure.goals.append(Goal(MODULE, "≤", 6))
    repeats = meter.repeats(HAND_OFFS)
    for subject in (MODULE, PY, FLOOR):
        with ExitStack() as stack:
            server = stack.enter_context(meter.server())
            work = partial(_ring(stack, server, subject, 10), repeats)
            figure.add(subject, round(meter.cost(server, subject, work) / repeats, 1))
    return [figure]


def inboxes(rounds: int) -> list[Figure]:
    """The hand-off to the next of 10 inbox waits against 1,000,000."""
    return [_compare_inboxes("inbox waits", 1_000_000, (), CpuTime(), rounds)]


def groups(rounds: int) -> list[Figure]:
    """The hand-off to the next of 10 waiting groups against 10,000."""
    options = ("GROUP", f"tenant-{wire.NUMBER}")
    return [_compare_inboxes("groups", 10_000, options, meter, rounds) for meter in METERS]


def names(rounds: int) -> list[Figure]:
    """An acquire of one name against SEM.MACQUIRE of three, with their releases."""
    three = [f"{commands.name_of('multi')}{index}" for index in range(3)]
    options = ("LIMIT", 4, "OWNER", commands.OWNER, "TTL", commands.USUAL_TTL_MS)
    multi = wire.command(
        "SEM.MACQUIRE", 3, *three, *options, reply=rb"\*3\r\n" + commands.GRANT * 3
    )
    multi = sum((commands.module(name).release for name in three), multi)
    plain = commands.module(commands.name_of("plain"), limit=4, ttl_ms=commands.USUAL_TTL_MS)
    figures = []
    for meter in METERS:
        with meter.server() as server:
            cases = {
                FEW: _cycle(server, plain.acquire + plain.release, range(PAIRS)),
                MANY: _cycle(server, multi, range(PAIRS)),
            }
            title = "1 and 3 names in one call: acquire and release"
            figures.append(_compare(title, cases, meter, PAIRS, rounds, within=3.5))
    return figures


def million(rounds: int) -> list[Figure]:
    """1,000 semaphores against 1,000,000, each with a holder."""
    memory = Figure(Section.MEMORY, "Memory per one-holder semaphore: 1,000,000 of them, bytes")
    memory.goals.append(Goal(MODULE, "≤", 600))
    pair = commands.module(commands.name_of(wire.NUMBER), limit=1)
    with wire.server() as few, wire.server() as many:
        wire.run(few, pair.acquire, range(1_000))
        memory.add(MODULE, bytes_each(many, pair.acquire, 1_000_000))
        cases = {
            FEW: _cycle(few, pair.release + pair.acquire, range(1_000)),
            # The stride keeps neighbours in memory from warming the caches for each other.
            MANY: _cycle(many, pair.release + pair.acquire, range(0, 1_000_000, 13)),
        }
        title = "1,000 and 1,000,000 semaphores: release and acquire"
        return [_compare(title, cases, CpuTime(), PAIRS, rounds), memory]


def _compare(
    title: str,
    cases: dict[str, Case],
    meter: Meter,
    timed_repeats: int,
    rounds: int,
    within: float | None = None,
) -> Figure:
    figure = Figure(Section.SCALE, f"{title}, {meter.unit}")
    figure.goals = [Goal(MANY, "≤", within, FEW)] if within else []
    figure.chart = "scale" if isinstance(meter, CpuTime) else None
    repeats = meter.repeats(timed_repeats)
    for size in interleave([FEW, MANY], meter.rounds(rounds)):
        case = cases[size]
        cost = meter.cost(case.server, f"{title} {size}", partial(case.repeat, repeats))
        figure.add(size, cost / repeats)
    return figure


def _compare_inboxes(
    what: str, many: int, options: tuple[str, ...], meter: Meter, rounds: int
) -> Figure:
    """One permit goes round the waits of one inbox: each gives it up and joins the queue again."""
    name = commands.name_of("ring")
    release, wait = commands.module(name).release, inbox.wait(name, *options)
    with ExitStack() as stack:
        cases = {}
        # The large one comes first, or the small one's inbox would close while it fills.
        for size, count in {MANY: many, FEW: 10}.items():
            server = stack.enter_context(meter.server())
            listener = stack.enter_context(closing(inbox.Inbox(server)))
            listener.run(wire.Exchange(wait.request, commands.GRANT), [0])
            listener.fill(wait, range(1, count + 1))
            turn = release + inbox.HAND_OFF + wait
            cases[size] = _cycle(server, turn, range(count + 1), listener)
        title = f"10 and {many:,} {what}: hand-off"
        return _compare(title, cases, meter, HAND_OFFS, rounds, within=1.3)


def _cycle(
    server: testbed.Server,
    exchange: wire.Exchange,
    numbers: range,
    connection: wire.Wire | None = None,
) -> Case:
    upcoming = itertools.cycle(numbers)
    run = connection.run if connection else partial(wire.run, server)
    return Case(server, lambda count: run(exchange, list(itertools.islice(upcoming, count))))


def _ring(
    stack: ExitStack, server: testbed.Server, subject: str, waiters: int
) -> Callable[[int], None]:
    """Passes one permit round a ring of connections: each gives it up and joins the queue again."""
    name = commands.name_of("ring")
    queue = f"{name}:queue"
    wait = wire.command("BLPOP", queue, 0, reply=rb"\*2\r\n\$\d+\r\n.+\r\n\$1\r\n1\r\n")
    if subject == MODULE:
        pair = commands.module(
            name, "BLOCK", str(commands.HOUR_MS), limit=1, ttl_ms=commands.USUAL_TTL_MS
        )
        wait, pass_on = pair.acquire, pair.release
        wire.run(server, commands.module(name, limit=1).acquire, [0])
    elif subject == PY:
        # Its best case: no attempt is refused, and no waiter's fallback retry comes due.
        commands.load_scripts(server)
        pair = commands.py_peer(name, limit=1, ttl_ms=commands.USUAL_TTL_MS)
        pass_on = pair.acquire + pair.release
    else:
        pass_on = wire.command("LPUSH", queue, 1, reply=commands.INTEGER)

    ring = [stack.enter_context(closing(wire.Wire(server))) for _ in range(waiters + 1)]
    for number, connection in enumerate(ring[1:], start=1):
        connection.park(wait.numbered(number))
    wire.wait_blocked(server, waiters)
    turns = itertools.cycle(range(len(ring)))
    turn = pass_on + wait

    def hand_off(count: int) -> None:
        for number in itertools.islice(turns, count):
            ring[number].send(turn.numbered(number))
            ring[number].expect(pass_on.reply)
            ring[(number + 1) % len(ring)].expect(wait.reply)

    # A connection's first turn sizes its buffers.
    hand_off(len(ring))
    return hand_off
