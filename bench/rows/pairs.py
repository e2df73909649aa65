"""The cost of an acquire and release that meet no contention, pipelined."""

from contextlib import closing
from functools import partial

import testbed

from .. import commands, wire
from ..figures import FLOOR, MODULE, NPM, PY, Figure, Goal, Section, interleave
from ..meters import CpuTime, Instructions, Meter

PAIRS = 10_000
NAME = "payments"
PAIR = "Acquire and release"
LIFE = "Acquire, refresh and release"


def pair(rounds: int) -> list[Figure]:
    """Server CPU per uncontended acquire and release, without a refresh and with one."""
    with testbed.server() as server, testbed.server(module=False) as bare:
        figure = _measure(PAIR, server, CpuTime(), rounds, bare=bare)
        life = _measure(LIFE, server, CpuTime(), rounds, refresh=True, bare=bare)
    figure.goals.append(Goal(PY, "≥", 2.5, MODULE))
    figure.chart = life.chart = "costs"
    return [figure, life]


def instructions(rounds: int) -> list[Figure]:
    """The same in instructions."""
    meter = Instructions()
    figure, life, toll = (
        Figure(Section.SERVER, f"{title}: {meter.unit}")
        for title in (PAIR, LIFE, "Added to each of the server's other commands")
    )
    # Each start seeds the server's hash tables anew, which moves a count by up to 2%.
    for _ in range(rounds):
        with meter.server() as server, meter.server(module=False) as bare:
            for total, title in ((figure, PAIR), (life, LIFE)):
                one = _measure(title, server, meter, 1, refresh=total is life, bare=bare)
                for subject in one.samples:
                    total.add(subject, one.median(subject))
            beside = _cost("floor beside the module", server, meter, _exchanges()[FLOOR])
        toll.add(MODULE, (beside - figure.samples[FLOOR][-1]) / 2)
    figure.goals += [Goal(MODULE, "≤", 62_600), Goal(NPM, ">", 1, MODULE)]
    life.goals.append(Goal(MODULE, "≤", 76_000))
    return [figure, life, toll]


def replica(rounds: int) -> list[Figure]:
    """The same with a replica attached, and the bytes that it is sent."""
    sent = Figure(Section.SERVER, "Acquire and release: bytes replicated", chart="costs")
    with testbed.server() as primary, testbed.server() as follower:
        follower.follow(primary)
        cost = _measure(f"{PAIR} with a replica", primary, CpuTime(), rounds)
        with wire.client(primary) as observer:
            for subject, exchange in _exchanges().items():
                before = observer.info("replication")["master_repl_offset"]
                wire.run(primary, exchange, range(PAIRS))
                after = observer.info("replication")["master_repl_offset"]
                sent.add(subject, (after - before) / PAIRS)
        follower.catch_up(primary)
    return [cost, sent]


def cluster(rounds: int) -> list[Figure]:
    """The same on a primary of a Redis Cluster."""
    with testbed.cluster() as nodes:
        primary = nodes.primary_of(commands.name_of(NAME))
        return [_measure(f"{PAIR} in a cluster, with a replica", primary, CpuTime(), rounds)]


def _exchanges(refresh: bool = False) -> dict[str, wire.Exchange]:
    pairs = {
        subject: make(f"{commands.name_of(NAME)}{index}", limit=4, ttl_ms=commands.USUAL_TTL_MS)
        for index, (subject, make) in enumerate(commands.SUBJECTS.items())
    }
    return {
        subject: (pair.acquire + pair.refresh if refresh else pair.acquire) + pair.release
        for subject, pair in pairs.items()
    }


def _measure(
    title: str,
    server: testbed.Server,
    meter: Meter,
    rounds: int,
    refresh: bool = False,
    bare: testbed.Server | None = None,
) -> Figure:
    """The other subjects run on `bare`, a server without the module, if there is one."""
    figure = Figure(Section.SERVER, f"{title}: {meter.unit}")
    commands.load_scripts(bare or server)
    exchanges = _exchanges(refresh)
    for subject in interleave(exchanges, meter.rounds(rounds)):
        host = server if subject == MODULE else bare or server
        figure.add(subject, _cost(f"{title} {subject}", host, meter, exchanges[subject]))
    return figure


def _cost(label: str, server: testbed.Server, meter: Meter, exchange: wire.Exchange) -> float:
    numbers = range(meter.repeats(PAIRS))
    with closing(wire.Wire(server)) as connection:
        connection.run(exchange, range(100))
        return meter.cost(server, label, partial(connection.run, exchange, numbers)) / len(numbers)
