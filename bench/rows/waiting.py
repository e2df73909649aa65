"""Waiting with no release in sight, through the real packages and the plain commands."""

import random
import time
from contextlib import ExitStack
from functools import partial

import redis
import testbed

from .. import commands, wire
from ..drivers import launch
from ..figures import NPM, PY, Figure, Goal, Section, fewer, interleave
from ..meters import core_percent
from .contention import RIVALS

# The PyPI peer's waiters try again this often when no release wakes them.
PY_RETRY_MS = 5_000
DEATHS = 25
IDLE_WAITERS = 500
# What the peers' scripts call, and what this benchmark does to watch.
NOT_FROM_WAITERS = ("time", "zcard", "zscore", "zremrangebyscore", "info", "hello", "client")


def death(rounds: int) -> list[Figure]:
    """A holder dies: from the end of its lease to the next grant. Each death is one sample."""
    figure = Figure(Section.WAITING, "A holder dies: lease end to next grant, ms")
    figure.chart = "waiting"
    for ours, peer in RIVALS.items():
        figure.goals += [Goal(peer, ">", 1, ours)]
    # The leases end evenly over the slower peer's retry period, and anywhere in the faster one's.
    jitter = random.Random(1)
    ttls_ms = [
        100 + death * PY_RETRY_MS // DEATHS + jitter.randrange(20) for death in range(DEATHS)
    ]
    # All four run at once, as they mostly sleep.
    with ExitStack() as stack:
        drivers = {}
        for subject in launch.SEMAPHORES:
            server = stack.enter_context(wire.server())
            driver = launch.connected(subject, server, kind="succeed", limit=1, ttls_ms=ttls_ms)
            drivers[subject] = stack.enter_context(driver)
        for driver_of_one in drivers.values():
            driver_of_one.start()
            # Keeps the subjects' leases from ending at the same moments.
            time.sleep(PY_RETRY_MS / DEATHS / len(drivers) / 1000)
        figure.samples = {subject: driver.results() for subject, driver in drivers.items()}
    if any(min(delays) < -1 for delays in figure.samples.values()):
        raise RuntimeError(f"a permit was granted before its lease ended: {figure.samples}")
    return [figure]


def waiters(rounds: int) -> list[Figure]:
    """The load from 500 waiters while nothing is released."""
    sent = Figure(Section.WAITING, "500 idle waiters: commands per second")
    sent.goals += [Goal(ours, "≤", 0) for ours in RIVALS]
    cpu = Figure(Section.WAITING, "500 idle waiters: server CPU, % of a core")
    ttls_ms = [commands.HOUR_MS] * (IDLE_WAITERS + 1)
    for subject in interleave(launch.SEMAPHORES, fewer(rounds)):
        with (
            wire.server() as server,
            wire.client(server) as observer,
            launch.connected(subject, server, kind="hold", limit=1, ttls_ms=ttls_ms) as driver,
        ):
            commands.load_scripts(server)
            driver.start()
            if subject == NPM:
                testbed.wait_until("all poll", lambda: _sent(observer) > 10 * IDLE_WAITERS)
            else:
                wire.wait_blocked(server, IDLE_WAITERS)
            window_s = 1.0
            if subject == PY:
                # One whole period, with its edges clear of the burst of retries.
                time.sleep(0.5)
                window_s = PY_RETRY_MS / 1000
            before, started = _sent(observer), time.monotonic()
            cpu.add(subject, core_percent(server, partial(time.sleep, window_s)))
            sent.add(subject, (_sent(observer) - before) / (time.monotonic() - started))
    return [sent, cpu]


def _sent(observer: redis.Redis) -> int:
    ignored = tuple(f"cmdstat_{command}" for command in NOT_FROM_WAITERS)
    calls = observer.info("commandstats").items()
    return sum(stats["calls"] for command, stats in calls if not command.startswith(ignored))
