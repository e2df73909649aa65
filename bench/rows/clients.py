"""What an application feels: this project's clients beside the peers' packages, heartbeats on."""

import time
from dataclasses import dataclass
from typing import Any

from .. import commands, wire
from ..drivers import launch
from ..figures import NPM, OURS_NODE, OURS_PYTHON, PY, Figure, Goal, Section, fewer, interleave
from ..meters import CpuTime
from .contention import check_peak

RIVALS = {OURS_PYTHON: PY, OURS_NODE: NPM}
BLOCKS = 3_000
TASKS = 2_000
LIMIT = 20
HOLD_MS = 20
LEASES = 5_000
# Every subject refreshes after a third of the TTL.
REFRESH_MS = 5_000


@dataclass(frozen=True)
class Run:
    result: Any
    elapsed_us: float
    client_cpu_us: float
    server_cpu_us: float
    connections: int
    # Of either peer's scripts, or SEM.REFRESH.
    refreshes: int


def block(rounds: int) -> list[Figure]:
    """One uncontended acquire and release after another: the process's CPU, and the time."""
    figures = []
    for kind, title, rivals, bounds in [
        ("cycle", "One acquire and release in a task", RIVALS, {PY: 2.0, NPM: 0.8}),
        ("cycle_in_thread", "The same in a thread", {OURS_PYTHON: PY}, {PY: 2.5}),
    ]:
        cpu = Figure(Section.CLIENTS, f"{title}: client CPU, µs")
        cpu.goals += [Goal(peer, "≥", bounds[peer], ours) for ours, peer in rivals.items()]
        elapsed = Figure(Section.CLIENTS, f"{title}: elapsed, µs")
        for subject in interleave([one for pair in rivals.items() for one in pair], rounds):
            run = run_application(subject, kind, limit=LIMIT, count=BLOCKS)
            cpu.add(subject, run.client_cpu_us / BLOCKS)
            elapsed.add(subject, run.elapsed_us / BLOCKS)
        figures += [cpu, elapsed]
    busy = Figure(Section.CLIENTS, "The same by 100 tasks at once: client CPU, µs")
    busy.goals.append(Goal(OURS_NODE, "≤", 0.5, NPM))
    for subject in interleave([OURS_NODE, NPM], rounds):
        run = run_application(subject, "cycle", limit=100, count=10 * BLOCKS, at_once=100)
        busy.add(subject, run.client_cpu_us / (10 * BLOCKS))
    figures.append(busy)
    figures[0].chart = "headlines"
    return figures


def crowd(rounds: int) -> list[Figure]:
    """2,000 tasks in one process, limit 20, 20 ms hold."""
    server = Figure(Section.CLIENTS, "2,000 tasks: server CPU per grant, µs", chart="headlines")
    client = Figure(Section.CLIENTS, "2,000 tasks: client CPU per grant, µs")
    busy = Figure(
        Section.CLIENTS, "2,000 tasks: time that permits are at work, %", chart="headlines"
    )
    connections = Figure(Section.CLIENTS, "2,000 tasks: connections", chart="headlines")
    for ours, peer in RIVALS.items():
        server.goals.append(Goal(peer, "≥", 3, ours))
        busy.goals.append(Goal(ours, "≥", 95))
        connections.goals.append(Goal(ours, "≤", 3))
    for subject in interleave(launch.APPLICATIONS, rounds):
        run = run_application(subject, "crowd", limit=LIMIT, count=TASKS, hold_ms=HOLD_MS)
        check_peak(subject, run.result, LIMIT)
        begins, ends = zip(*run.result, strict=True)
        busy.add(subject, 100 * (sum(ends) - sum(begins)) / (LIMIT * (max(ends) - min(begins))))
        server.add(subject, run.server_cpu_us / TASKS)
        client.add(subject, run.client_cpu_us / TASKS)
        connections.add(subject, run.connections)
    return [server, client, busy, connections]


def heartbeats(rounds: int) -> list[Figure]:
    """5,000 held leases: the CPU of client and server for each refresh."""
    client = Figure(Section.CLIENTS, "5,000 leases: client CPU per refresh, µs", chart="headlines")
    server = Figure(Section.CLIENTS, "5,000 leases: server CPU per refresh, µs", chart="headlines")
    both = Figure(Section.CLIENTS, "5,000 leases: both together, µs")
    both.goals += [Goal(peer, "≥", 3, ours) for ours, peer in RIVALS.items()]
    for subject in interleave(launch.APPLICATIONS, fewer(rounds)):
        run = run_application(
            subject, "keep", 3 * REFRESH_MS, limit=LEASES, count=LEASES, hold_ms=REFRESH_MS
        )
        if run.refreshes < LEASES / 2:
            raise RuntimeError(f"{subject} made only {run.refreshes} refreshes in a period")
        client.add(subject, run.client_cpu_us / run.refreshes)
        server.add(subject, run.server_cpu_us / run.refreshes)
        both.add(subject, (run.client_cpu_us + run.server_cpu_us) / run.refreshes)
    return [client, server, both]


def run_application(
    subject: str, kind: str, ttl_ms: int = commands.USUAL_TTL_MS, **scenario: int
) -> Run:
    with (
        wire.server() as server,
        wire.client(server) as observer,
        launch.application(subject, server, kind=kind, ttl_ms=ttl_ms, **scenario) as driver,
    ):
        outcome: list[Any] = []

        def work() -> None:
            driver.start()
            outcome.extend(driver.results())

        observer.config_resetstat()
        started = time.monotonic()
        server_cpu_us = CpuTime().cost(server, subject, work)
        elapsed_us = (time.monotonic() - started) * 1e6
        calls = {
            name.lower(): stats["calls"] for name, stats in observer.info("commandstats").items()
        }
        refreshes = calls.get("cmdstat_sem.refresh", 0) + calls.get("cmdstat_evalsha", 0)
        connections = sum(client["name"] != wire.OBSERVER for client in observer.client_list())
    client_cpu_us, result = outcome
    return Run(result, elapsed_us, client_cpu_us, server_cpu_us, connections, refreshes)
