"""What holders and semaphores add to the server's `used_memory`."""

import time

import redis
import testbed

from .. import commands, wire
from ..figures import MODULE, NPM, PY, Figure, Goal, Section, interleave

COUNT = 50_000


def memory(rounds: int) -> list[Figure]:
    """Bytes per holder and per semaphore. They don't vary, so there is one round."""
    crowded = Figure(
        Section.MEMORY, "Memory per holder: 50,000 on a semaphore, bytes", chart="costs"
    )
    small = Figure(Section.MEMORY, "Memory per holder: 100 on a semaphore, bytes")
    single = Figure(
        Section.MEMORY, "Memory per one-holder semaphore: 50,000 of them, bytes", chart="costs"
    )
    for subject in interleave([MODULE, PY, NPM], 1):
        make = commands.SUBJECTS[subject]
        crowded.add(subject, _on_new_server(make(commands.name_of("crowded")).acquire, COUNT))
        single.add(
            subject, _on_new_server(make(commands.name_of(wire.NUMBER), limit=1).acquire, COUNT)
        )
        one_each = [make(commands.name_of(f"{index:08}")).acquire for index in range(100)]
        small.add(subject, _on_new_server(sum(one_each[1:], one_each[0]), 100) / len(one_each))

    per_holder = [small, crowded]
    for kind in ("weighted", "slotted"):
        pair = commands.module(commands.name_of(kind), *commands.LEASE_KINDS[kind])
        figure = Figure(Section.MEMORY, f"Memory per {kind} holder: 50,000 on a semaphore, bytes")
        figure.add(MODULE, _on_new_server(pair.acquire, COUNT))
        per_holder.append(figure)
    for figure in per_holder:
        figure.goals.append(Goal(MODULE, "≤", 280))
    single.goals.append(Goal(MODULE, "≤", 600))
    return [*per_holder, single]


def bytes_each(
    server: testbed.Server, acquire: wire.Exchange, count: int, connections: int = 1
) -> float:
    # The first call brings one-off costs, such as each command's latency histogram.
    wire.run(server, acquire, [0])
    with wire.client(server) as observer:
        observer.flushall()
        before = _data_bytes(observer, connections)
        wire.run(server, acquire, range(count))
        return (_data_bytes(observer, connections) - before) / count


def _data_bytes(observer: redis.Redis, connections: int) -> int:
    testbed.wait_until(
        "the load's buffers are freed",
        lambda: observer.info("clients")["connected_clients"] == connections,
    )
    _finish_rehashing(observer)
    return int(observer.info("memory")["used_memory"])


def _finish_rehashing(observer: redis.Redis) -> None:
    """While a table of keys grows it exists twice. A faster cron gets that over with."""

    def is_done() -> bool:
        # The command that asks walks every table, so the cron needs time between two of them.
        time.sleep(observer.dbsize() / 2e6)
        return b"rehashing target" not in observer.execute_command("DEBUG", "HTSTATS", 0)

    usual_hz = observer.info("server")["configured_hz"]
    observer.config_set("hz", 500)
    testbed.wait_until("the tables of keys have grown", is_done)
    observer.config_set("hz", usual_hz)


def _on_new_server(acquire: wire.Exchange, count: int) -> float:
    with wire.server() as server:
        commands.load_scripts(server)
        return bytes_each(server, acquire, count)
