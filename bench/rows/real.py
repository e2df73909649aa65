"""The server's costs for calls as our clients send them, and whole calls under rates."""

import re
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import redis_semaphore_native
import testbed

from .. import commands, inbox, wire
from ..figures import MODULE, NPM, OURS_NODE, OURS_PYTHON, PY, Figure, Goal, Section, interleave
from ..meters import CpuTime, Instructions, Meter
from . import clients, memory

SUBJECTS = (MODULE, PY, NPM)
PAIRS = 10_000
NAMES = 20
# Stands for a token, and is as long as one.
TOKEN = b"T" * 16
CALLS = 3_000
LIMITS = "limits package"
FLEXIBLE = "rate-limiter-flexible"
MIX = "npm peers together"
TRIP_MS = 200
REST_S = 60


def among(rounds: int) -> list[Figure]:
    """An acquire and release through an inbox, among 0, 100 and 400 holders."""
    figures = []
    for meter, bounds in (
        (CpuTime(), {400: 0.85}),
        (Instructions(), {0: 1.1, 100: 0.65, 400: 1.1}),
    ):
        with meter.server() as server:
            commands.load_scripts(server)
            for holders in (0, 100, 400):
                title = f"Acquire and release among {holders} holders: {meter.unit}"
                figure = Figure(Section.REAL, title)
                figure.goals += (
                    [Goal(MODULE, "≤", bounds[holders], NPM)] if holders in bounds else []
                )
                for subject in interleave(SUBJECTS, meter.rounds(rounds)):
                    figure.add(subject, _pair(server, meter, subject, holders))
                figures.append(figure)

    lone = Figure(Section.REAL, "Memory per one-holder semaphore, bytes")
    lone.goals.append(Goal(MODULE, "≤", 3.3, NPM))
    for subject in SUBJECTS:
        with wire.server() as server, closing(inbox.Inbox(server)):
            commands.load_scripts(server)
            acquire = _as_clients_send(subject, commands.name_of(wire.NUMBER)).acquire
            lone.add(subject, memory.bytes_each(server, acquire, 20_000, connections=2))
    return [*figures, lone]


def calls(rounds: int) -> list[Figure]:
    """One call after another under a minute's rate, and under the README's three limits."""
    rate_subjects = [OURS_PYTHON, LIMITS, OURS_NODE, FLEXIBLE]
    client = Figure(Section.CALLS, "A call under a minute's rate: client CPU, µs")
    server = Figure(Section.CALLS, "The same: server CPU, µs")
    client.goals += [Goal(OURS_PYTHON, "≤", 1, LIMITS), Goal(OURS_NODE, "≤", 1.25, FLEXIBLE)]
    server.goals.append(Goal(OURS_PYTHON, "≤", 0.8, LIMITS))
    runners = {LIMITS: PY, FLEXIBLE: NPM, MIX: NPM}
    for subject in interleave(rate_subjects, rounds):
        run = clients.run_application(
            runners.get(subject, subject), "rate", limit=10**6, count=CALLS
        )
        client.add(subject, run.client_cpu_us / CALLS)
        server.add(subject, run.server_cpu_us / CALLS)
    three = Figure(Section.CALLS, "A call under three limits, with a settlement: client CPU, µs")
    three.goals.append(Goal(OURS_NODE, "≤", 0.7, MIX))
    for subject in interleave([OURS_NODE, MIX], rounds):
        run = clients.run_application(
            runners.get(subject, subject), "three", limit=10**9, count=CALLS
        )
        three.add(subject, run.client_cpu_us / CALLS)
    return [client, server, three]


def trips(rounds: int) -> list[Figure]:
    """Round trips, by the time that calls take through a slow relay. Handshakes aren't slowed."""
    figures = []

    def count(what: str, most: int, call: Callable[[], object]) -> None:
        started = time.monotonic()
        call()
        figures.append(
            Figure(Section.CALLS, f"Round trips: {what}", [Goal(OURS_PYTHON, "≤", most)])
        )
        figures[-1].add(OURS_PYTHON, round((time.monotonic() - started) * 1000 / TRIP_MS))

    with wire.server() as server, testbed.proxy(server.port) as relay:
        relay.delay(TRIP_MS)
        mutex = redis_semaphore_native.Client(f"redis://{testbed.HOST}:{relay.port}").mutex("one")
        held: list[redis_semaphore_native.Lease] = []
        count("the first acquire", 3, lambda: held.append(mutex.acquire()))
        count("a refused try", 1, mutex.try_acquire)
        count("a status", 1, mutex.status)
        held.pop().release()
        time.sleep(REST_S)
        count("an acquire after a minute's rest", 1, lambda: held.append(mutex.acquire()))
        held.pop().release()
    return figures


def _as_clients_send(subject: str, name: str) -> commands.Pair:
    """The module's release still lacks its token."""
    ttl_ms = commands.USUAL_TTL_MS
    if subject != MODULE:
        return commands.SUBJECTS[subject](name, ttl_ms=ttl_ms)
    through = ("INBOX", inbox.NAME)
    pair = commands.module(name, *through, "BLOCK", "0", ttl_ms=ttl_ms)
    words = ("SEM.RELEASE", name, commands.OWNER, "TOKEN", TOKEN.decode(), *through, "TAG", 1)
    return commands.Pair(pair.acquire, pair.refresh, wire.command(*words, reply=commands.ONE))


def _pair(server: testbed.Server, meter: Meter, subject: str, holders: int) -> float:
    """A release names its grant's token, so the calls go out in batches, one to a name."""
    names = [commands.name_of(f"n{index}") for index in range(NAMES)]
    with wire.client(server) as observer, closing(inbox.Inbox(server)) as connection:
        observer.flushall()
        started = time.monotonic()
        for name in names:
            connection.fill(_as_clients_send(subject, name).acquire, range(holders))
        # The npm peer sends the time, and a new lease sorts after the others.
        pairs = [_as_clients_send(subject, name) for name in names]

        def batches(count: int) -> None:
            for number in range(1000, 1000 + count):
                grants = connection.ask(b"".join(pair.acquire.numbered(number) for pair in pairs))
                tokens = re.findall(rb"token\r\n:(\d+)", grants) or [TOKEN] * NAMES
                releases = (
                    pair.release.numbered(number).replace(TOKEN, token)
                    for pair, token in zip(pairs, tokens, strict=True)
                )
                replies = connection.ask(b"".join(releases))
                if not re.fullmatch(pairs[0].release.reply * NAMES, replies):
                    raise RuntimeError(f"{subject}'s releases got {replies[:300]!r}")
            connection.keep_open()

        batches(200)
        count = meter.repeats(PAIRS) // NAMES
        cost = meter.cost(server, f"among {holders} {subject}", partial(batches, count))
    if (time.monotonic() - started) * 1000 > commands.USUAL_TTL_MS:
        raise RuntimeError("the other holders lapsed: is the machine idle?")
    testbed.wait_until("the inbox closes", lambda: _inboxes(server) == 0)
    return cost / (count * NAMES)


def _inboxes(server: testbed.Server) -> int:
    with wire.client(server) as observer:
        return int(observer.info("semaphore")["semaphore_inboxes"])
