"""Runs one scenario through redis-py. driver.js is its twin.

It takes the scenario as JSON, connects, prints a line, starts when it reads one, and prints its
result as JSON. It ends when standard input closes.
"""

import json
import os
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import redis
import redis_semaphore


@dataclass(frozen=True)
class Scenario:
    kind: str
    # "module", "peer" or "floor".
    lease: str
    port: int
    name: str
    limit: int
    # One for each worker.
    ttls_ms: list[int]
    hold_ms: float = 0
    duration_ms: float = 0


class ModuleLease:
    def __init__(self, client: redis.Redis, name: str, limit: int, ttl_ms: int) -> None:
        self._call: Any = client.execute_command
        self._name = f"semaphore:{name}"
        self._options = ("LIMIT", limit, "TTL", ttl_ms, "BLOCK", 0)

    def acquire(self) -> None:
        self.owner = str(uuid.uuid4())
        grant = self._call("SEM.ACQUIRE", self._name, "OWNER", self.owner, *self._options)
        self.token, self.ends_ms = grant[b"token"], grant[b"expires_at"]

    def release(self) -> bool:
        return bool(self._call("SEM.RELEASE", self._name, self.owner))


class PeerLease:
    def __init__(self, client: redis.Redis, name: str, limit: int, ttl_ms: int) -> None:
        config = redis_semaphore.SemaphoreConfig(name, limit, lock_timeout=ttl_ms / 1000)
        self._semaphore = redis_semaphore.Semaphore(client, config)
        # The plain commands have no heartbeat thread, so the peer is spared its own, for which it
        # has no public switch.
        self._semaphore._refresh_interval = 0

    def acquire(self) -> None:
        grant = self._semaphore.acquire()
        assert grant.success and grant.expires_at
        self.owner, self.token = grant.identifier, grant.fencing_token
        self.ends_ms = grant.expires_at * 1000

    def release(self) -> bool:
        return self._semaphore.release()


class FloorLease:
    """The least that waiting can cost: the permits are items of a list, and never lapse."""

    owner, token, ends_ms = "", None, 0.0

    def __init__(self, client: redis.Redis, name: str, limit: int, ttl_ms: int) -> None:
        self._call: Any = client.execute_command
        self._name = name

    def acquire(self) -> None:
        self._call("BLPOP", self._name, 0)

    def release(self) -> bool:
        return bool(self._call("LPUSH", self._name, 1))


Lease = ModuleLease | PeerLease | FloorLease
LEASES: dict[str, type[Lease]] = {"module": ModuleLease, "peer": PeerLease, "floor": FloorLease}


def now_ms() -> float:
    return time.time() * 1000


def new_lease(scenario: Scenario, client: redis.Redis, worker: int, suffix: str = "") -> Lease:
    kind = LEASES[scenario.lease]
    return kind(client, scenario.name + suffix, scenario.limit, scenario.ttls_ms[worker])


def contend(scenario: Scenario, client: redis.Redis, worker: int, started_ms: float) -> object:
    """Acquires, holds and releases until the time is up."""
    lease, grants = new_lease(scenario, client, worker), []
    while (asked := now_ms() - started_ms) < scenario.duration_ms:
        lease.acquire()
        granted = now_ms() - started_ms
        time.sleep(scenario.hold_ms / 1000)
        grants.append([lease.owner, lease.token, asked, granted, now_ms() - started_ms])
        if not lease.release():
            raise RuntimeError("a lease was lost")
    return grants


def succeed(scenario: Scenario, client: redis.Redis, worker: int, started_ms: float) -> object:
    """Abandons a lease, waits for its permit, and gives the ms from its end to the new grant."""
    dead, heir = (new_lease(scenario, client, worker, str(worker)) for _ in range(2))
    dead.acquire()
    heir.acquire()
    return now_ms() - dead.ends_ms


def hold(scenario: Scenario, client: redis.Redis, worker: int, started_ms: float) -> object:
    """Acquires and never releases, so those beyond the limit wait for good."""
    new_lease(scenario, client, worker).acquire()
    return None


def exit_with_input() -> None:
    sys.stdin.read()
    # Workers may be blocked for good.
    os._exit(0)


def main() -> None:
    scenario = Scenario(**json.loads(sys.argv[1]))
    work = {"contend": contend, "succeed": succeed, "hold": hold}[scenario.kind]
    clients = [
        redis.Redis("127.0.0.1", scenario.port, protocol=3, socket_timeout=None)
        for _ in scenario.ttls_ms
    ]
    for client in clients:
        client.ping()
    print("connected", flush=True)
    input()
    watcher = threading.Thread(target=exit_with_input, daemon=True)
    watcher.start()
    started_ms, pool = now_ms(), ThreadPoolExecutor(len(clients))
    running = [
        pool.submit(work, scenario, client, worker, started_ms)
        for worker, client in enumerate(clients)
    ]
    print(json.dumps([worker.result() for worker in running]), flush=True)
    watcher.join()


if __name__ == "__main__":
    main()
