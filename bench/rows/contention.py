"""Fifty workers share four permits, through the real packages and the plain commands."""

import itertools
import re
import statistics
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import testbed

from .. import commands, wire
from ..drivers import launch
from ..figures import (
    FLOOR_PYTHON,
    MODULE_NODE,
    MODULE_PYTHON,
    NPM,
    PY,
    Figure,
    Goal,
    Section,
    fewer,
    interleave,
)
from ..meters import CpuTime

WORKERS = 50
LIMIT = 4
HOLD_MS = 2
DURATION_MS = 1_500
RIVALS = {MODULE_PYTHON: PY, MODULE_NODE: NPM}


class Grant(NamedTuple):
    """Its times are in ms since the run began."""

    owner: str
    token: int | None
    asked: float
    granted: float
    done: float


def contention(rounds: int) -> list[Figure]:
    """50 workers, limit 4, 2 ms hold: throughput, waits and server CPU."""
    rate = Figure(Section.WAITING, "50 workers: grants per second", chart="waiting")
    busy = Figure(Section.WAITING, "50 workers: time that permits are at work, %")
    p99 = Figure(Section.WAITING, "50 workers: p99 wait, ms", chart="waiting")
    cpu = Figure(Section.WAITING, "50 workers: server CPU per grant, µs", chart="waiting")
    cpu.goals.append(Goal(PY, "≥", 2.5, MODULE_PYTHON))
    for ours, peer in RIVALS.items():
        rate.goals += [Goal(ours, ">", 1, peer)]
        p99.goals.append(Goal(peer, "≥", 8, ours))

    for subject in interleave([*launch.SEMAPHORES, FLOOR_PYTHON], rounds):
        with wire.server() as server:
            grants, cpu_us = _contend(subject, server)
        # Those still queued when the time is up count for their waits only.
        in_time = [grant for grant in grants if grant.done <= DURATION_MS]
        waits = [grant.granted - grant.asked for grant in grants]
        rate.add(subject, len(in_time) * 1000 / DURATION_MS)
        held_ms = sum(grant.done - grant.granted for grant in in_time)
        busy.add(subject, 100 * held_ms / (LIMIT * DURATION_MS))
        p99.add(subject, statistics.quantiles(waits, n=100)[-1])
        cpu.add(subject, cpu_us / len(grants))
    return [rate, busy, p99, cpu]


def order(rounds: int) -> list[Figure]:
    """The same under MONITOR: commands per grant, and grants that overtook a waiter."""
    sent = Figure(Section.WAITING, "50 workers: client commands per grant")
    overtook = Figure(Section.WAITING, "50 workers: grants that overtook a waiter, %")
    sent.goals += [Goal(ours, "≤", 2) for ours in RIVALS]
    overtook.goals += [Goal(ours, "≤", 0) for ours in RIVALS]
    for subject in interleave(launch.SEMAPHORES, fewer(rounds)):
        with wire.server() as server:
            with _monitor(server) as log:
                grants, _ = _contend(subject, server)
            lines = [line for line in log.read_text().splitlines() if launch.NAME in line]
        sent.add(subject, sum(" lua] " not in line for line in lines) / len(grants))
        overtook.add(subject, 100 * _count_overtakers(grants, lines) / len(grants))
    return [sent, overtook]


def _contend(subject: str, server: testbed.Server) -> tuple[list[Grant], float]:
    """The grants, and the server's CPU µs for them."""
    commands.load_scripts(server)
    if subject == FLOOR_PYTHON:
        with wire.client(server) as client:
            client.lpush(launch.NAME, *[1] * LIMIT)
    grants: list[Grant] = []
    with launch.connected(
        subject,
        server,
        kind="contend",
        limit=LIMIT,
        ttls_ms=[commands.USUAL_TTL_MS] * WORKERS,
        hold_ms=HOLD_MS,
        duration_ms=DURATION_MS,
    ) as driver:

        def work() -> None:
            driver.start()
            grants.extend(itertools.starmap(Grant, itertools.chain(*driver.results())))

        cpu_us = CpuTime().cost(server, subject, work)
    check_peak(subject, [(grant.granted, grant.done) for grant in grants], LIMIT)
    return grants, cpu_us


def check_peak(subject: str, holds: list[tuple[float, float]], limit: int) -> None:
    changes = sorted(change for begin, end in holds for change in [(begin, 1), (end, -1)])
    if (most := max(itertools.accumulate(step for _, step in changes))) != limit:
        raise RuntimeError(f"{subject} had {most} holders at its peak, with a limit of {limit}")


@contextmanager
def _monitor(server: testbed.Server) -> Iterator[Path]:
    log = server.dir / "monitor.log"
    monitor = [str(testbed.cli_path()), "-h", testbed.HOST, "-p", str(server.port), "MONITOR"]
    with log.open("w") as output, subprocess.Popen(monitor, stdout=output) as cli:
        try:
            testbed.wait_until("MONITOR starts", log.read_text)
            yield log
            with wire.client(server) as client:
                client.echo("the end")
            testbed.wait_until("MONITOR has caught up", lambda: "the end" in log.read_text())
        finally:
            cli.kill()


def _count_overtakers(grants: list[Grant], lines: list[str]) -> int:
    """By the server's order of events, as the clients' own clocks race with their sockets."""
    owners = {grant.owner for grant in grants}
    arrived: dict[str, int] = {}
    added: dict[str, int] = {}
    for place, line in enumerate(lines):
        for owner in owners.intersection(re.findall(r'"([^"]*)"', line)):
            arrived.setdefault(owner, place)
            if '"zadd"' in line:
                added[owner] = place
    # The npm peer has no tokens, but its script's ZADD is the grant.
    served = sorted(grants, key=lambda grant: grant.token or added[grant.owner])
    arrivals = [arrived[grant.owner] for grant in reversed(served)]
    # A grant overtook if anyone served after it had arrived before it.
    earliest_from_here_on = itertools.accumulate(arrivals, min)
    return sum(
        own > earliest for own, earliest in zip(arrivals, earliest_from_here_on, strict=True)
    )
