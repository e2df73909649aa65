"""Windows beside other rate limiters, and a tenant beside others that are throttled."""

import statistics
import time
from contextlib import closing
from functools import partial
from importlib.resources import files

import testbed

from .. import commands, inbox, wire
from ..figures import FEW, MANY, MODULE, Figure, Goal, Section, interleave
from ..meters import Instructions
from .confirmed import with_replica
from .memory import bytes_each
from .newest import on_redis_8

LIMITS = "limits package"
INCREX = "INCREX"
SECOND, MINUTE = "a second", "a minute"
WINDOWS_MS = {SECOND: 1_000, MINUTE: 60_000}
# With these a window is long, and is filled within seconds.
BRIEF_GRACE = "semaphore.failover-grace 1000"
BRIEF_MS = 3_000
CALLS = 2_000
THROTTLED = 100_000


def call(name: str, window_ms: int, *options: str | int) -> wire.Exchange:
    arguments = ("LIMIT", commands.ROOMY, "WINDOW", window_ms, *options)
    return wire.command("SEM.ACQUIRE", name, *arguments, reply=commands.GRANT)


def window(rounds: int) -> list[Figure]:
    """A call's instructions with every bucket in use, beside the limits package's moving window."""
    return [_instructions("A call on a full window: instructions", {})]


def increx(rounds: int) -> list[Figure]:
    """The same on Redis 8, beside its INCREX, which is a fixed window."""
    return on_redis_8([_beside_increx], rounds)


def _beside_increx(rounds: int) -> list[Figure]:
    options = ("BYINT", 1, "UBOUND", commands.ROOMY, "EX", 60, "ENX")
    fixed = wire.command("INCREX", "fixed", *options, reply=rb"\*2\r\n" + commands.INTEGER * 2)
    return [_instructions("The same on Redis 8: instructions", {INCREX: fixed})]


def _instructions(title: str, others: dict[str, wire.Exchange]) -> Figure:
    meter, figure = Instructions(), Figure(Section.RATES, title, [Goal(MODULE, "≤", 0.5, LIMITS)])
    script = files("limits") / "resources/redis/lua_scripts/acquire_moving_window.lua"
    with meter.server(BRIEF_GRACE) as server, wire.client(server) as loader:
        sha = str(loader.script_load(script.read_text()))
        arguments = ("moving", str(time.time()), commands.ROOMY, 60, 1)
        moving = wire.command("EVALSHA", sha, 1, *arguments, reply=commands.ONE)
        for subject, exchange in (
            {MODULE: call("rate", BRIEF_MS), LIMITS: moving} | others
        ).items():
            _fill(server, exchange, names=1, seconds=BRIEF_MS / 1000 if subject == MODULE else 0.1)
            work = partial(wire.run, server, exchange, range(CALLS))
            figure.add(subject, meter.cost(server, f"{title} {subject}", work) / CALLS)
    return figure


def _fill(server: testbed.Server, exchange: wire.Exchange, names: int, seconds: float) -> None:
    until = time.monotonic() + seconds
    with closing(wire.Wire(server)) as connection:
        while time.monotonic() < until:
            connection.run(exchange, range(names))


def quota(rounds: int) -> list[Figure]:
    """A long window's memory, and its calls' latency with a 2 ms disk and a replica 1 ms away."""
    figures, count = [], 200
    for what, exchange in {
        "name": call(f"rate:{wire.NUMBER}", BRIEF_MS),
        "group": call("rate", BRIEF_MS, "GROUP", f"tenant-{wire.NUMBER}", "GROUPLIMIT", 5_000),
    }.items():
        title = f"Memory per {what} with a full long window, bytes"
        figures.append(Figure(Section.RATES, title, [Goal(MODULE, "≤", 1024)]))
        with wire.server(BRIEF_GRACE) as server, wire.client(server) as observer:
            bytes_each(server, call("first", BRIEF_MS), 1)
            # The module's cache of key names has a fixed size, and is no name's cost.
            wire.run(
                server,
                wire.command("SEM.RELEASE", f"past:{wire.NUMBER}", "nobody", reply=rb":0\r\n"),
                range(10_000),
            )
            before = observer.info("memory")["used_memory"]
            _fill(server, exchange, count, 1.2 * BRIEF_MS / 1000)
            figures[-1].add(MODULE, (observer.info("memory")["used_memory"] - before) / count)

    title = "Median call with a slow disk and a replica, µs"
    latency = Figure(Section.RATES, title, [Goal(MINUTE, "≤", 1.3, SECOND)])
    with with_replica(testbed.server_on_slow_disk()) as server, closing(wire.Wire(server)) as link:
        for kind in interleave(WINDOWS_MS, 3 * rounds):
            exchange, times_s = call(kind, WINDOWS_MS[kind]), []
            for _ in range(CALLS):
                started = time.perf_counter()
                link.send(exchange.request)
                link.expect(exchange.reply)
                times_s.append(time.perf_counter() - started)
            latency.add(kind, statistics.median(times_s) * 1e6)
    return [*figures, latency]


def throttled(rounds: int) -> list[Figure]:
    """A tenant's grant and release beside 10 waiters that are over their rate, and 100,000."""
    title = f"A quiet tenant beside 10 and {THROTTLED:,} throttled waiters: instructions"
    meter, figure = Instructions(), Figure(Section.RATES, title, [Goal(MANY, "≤", 1.3, FEW)])

    def ask(tenant: str, *options: str | int, reply: bytes) -> wire.Exchange:
        rate = f"{{api}}:{tenant}"
        common = ("OWNER", commands.OWNER, "GROUP", tenant, "LIMIT", 20)
        own = ("FOR", rate, "WINDOW", commands.HOUR_MS, "LIMIT", commands.ROOMY)
        return wire.command("SEM.MACQUIRE", 2, "{api}", rate, *common, *own, *options, reply=reply)

    quiet = ask("quiet", reply=rb"\*2\r\n" + commands.GRANT * 2) + commands.module("{api}").release
    noisy = ask("noisy", "BLOCK", 0, "INBOX", inbox.NAME, reply=rb"\+WAITING\r\n")
    for subject, waiters in {FEW: 10, MANY: THROTTLED}.items():
        with meter.server() as server, closing(inbox.Inbox(server)) as waiting:
            waiting.run(call("{api}:noisy", commands.HOUR_MS, "PERMITS", commands.ROOMY), [0])
            waiting.fill(noisy, range(waiters))
            waiting.park(wire.command("SEM.LISTEN", inbox.NAME, "BLOCK", 0, reply=b"").request)
            work = partial(wire.run, server, quiet, range(CALLS // 4))
            figure.add(subject, meter.cost(server, f"{title} {subject}", work) / (CALLS // 4))
    return [figure]
