"""The cost of an acquire and release that meet no contention, pipelined."""

from contextlib import closing
from functools import partial

import testbed

from .. import commands, wire
from ..figures import MODULE, PY, Figure, Goal, Section, interleave
from ..meters import CpuTime, Instructions, Meter

PAIRS = 10_000
NAME = "payments"


def pair(rounds: int) -> list[Figure]:
    """Server CPU per uncontended acquire and release."""
    with testbed.server() as server:
        figure = _measure("standalone", server, CpuTime(), rounds)
        long = _measure("1-hour TTL", server, CpuTime(), rounds, commands.HOUR_MS)
    figure.goals += [Goal(PY, "≥", 2.5, MODULE), Goal(PY, "≥", 4, MODULE, kind="aim")]
    figure.chart = "headlines"
    return [figure, long]


def instructions(rounds: int) -> list[Figure]:
    """The same in instructions."""
    meter = Instructions()
    with meter.server() as server:
        return [
            _measure("standalone", server, meter, rounds),
            _measure("1-hour TTL", server, meter, rounds, commands.HOUR_MS),
        ]


def replica(rounds: int) -> list[Figure]:
    """The same with a replica attached, and the bytes that it is sent."""
    sent = Figure(Section.UNCONTENDED, "Acquire and release: replication, bytes", chart="costs")
    with testbed.server() as primary, testbed.server() as follower:
        follower.follow(primary)
        cost = _measure("with a replica", primary, CpuTime(), rounds)
        with wire.client(primary) as observer:
            for subject, exchange in _exchanges(commands.USUAL_TTL_MS).items():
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
        return [_measure("in a cluster, with a replica", primary, CpuTime(), rounds)]


def _exchanges(ttl_ms: int) -> dict[str, wire.Exchange]:
    pairs = {
        subject: make(f"{commands.name_of(NAME)}{index}", limit=4, ttl_ms=ttl_ms)
        for index, (subject, make) in enumerate(commands.SUBJECTS.items())
    }
    return {subject: pair.acquire + pair.release for subject, pair in pairs.items()}


def _measure(
    where: str,
    server: testbed.Server,
    meter: Meter,
    rounds: int,
    ttl_ms: int = commands.USUAL_TTL_MS,
) -> Figure:
    figure = Figure(Section.UNCONTENDED, f"Acquire and release: {where}, {meter.unit}")
    commands.load_scripts(server)
    exchanges, numbers = _exchanges(ttl_ms), range(meter.repeats(PAIRS))
    with closing(wire.Wire(server)) as connection:
        for subject in interleave(exchanges, meter.rounds(rounds)):
            connection.run(exchanges[subject], range(100))
            work = partial(connection.run, exchanges[subject], numbers)
            figure.add(
                subject, meter.cost(server, f"pair {subject} ttl {ttl_ms}", work) / len(numbers)
            )
    return figure
