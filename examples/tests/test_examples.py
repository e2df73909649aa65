"""Runs each example as a user would, against a real server."""

import re
import signal
import sys
from pathlib import Path

import celery
import pytest
import testbed
from celery.exceptions import SoftTimeLimitExceeded
from redis_semaphore_native import Client

EXAMPLES = Path(__file__).resolve().parents[1]
NAME = "semaphore:reports"
PLAIN = {
    "redis-cli": [EXAMPLES / "plain/with_redis_cli.sh"],
    "redis-py": [sys.executable, EXAMPLES / "plain/with_redis_py.py"],
    "redigo": [testbed.ROOT / "target/with_redigo"],
    "ioredis": ["node", EXAMPLES / "plain/with_ioredis.mjs"],
}


def acquires(client):
    return client.info("commandstats")["cmdstat_sem.acquire"]["calls"]


def start_behind_a_holder(start, client, example, wait_ms):
    client.execute_command("SEM.ACQUIRE", NAME, "LIMIT", 2, "PERMITS", 2, "OWNER", "a", "PERSIST")
    process = start(PLAIN[example])

    def long_waits():
        queue = client.execute_command("SEM.STATUS", NAME, "FULL")["queue"]
        return [waiter["owner"] for waiter in queue if waiter["waited"] >= wait_ms]

    [owner] = testbed.wait_until("one unbroken wait", long_waits)
    return process, owner


@pytest.mark.parametrize("example", PLAIN)
def test_a_plain_client_waits_refreshes_and_releases(start, client, example):
    # Longer than the timeout that each example gives its other calls, or past one whole BLOCK.
    is_sliced = example in ("redis-py", "redigo")
    process, _ = start_behind_a_holder(start, client, example, wait_ms=0 if is_sliced else 5500)
    if is_sliced:
        testbed.wait_until("a second BLOCK", lambda: acquires(client) >= 3)
    client.execute_command("SEM.RELEASE", NAME, "a")
    output, errors = process.communicate(timeout=testbed.TIMEOUT_S)

    assert process.returncode == 0, errors
    assert output.splitlines()[0] == f"acquired with token {client.get(f'{NAME}:fencing')}"
    assert client.info("commandstats")["cmdstat_sem.refresh"]["calls"] == 3
    assert client.info("semaphore")["semaphore_released"] == 2


@pytest.mark.parametrize("example", PLAIN)
def test_a_plain_client_stops_when_its_lease_is_lost(start, client, example):
    process, owner = start_behind_a_holder(start, client, example, wait_ms=0)
    grant_and_evict = client.pipeline()
    for holder in ("a", owner):
        grant_and_evict.execute_command("SEM.RELEASE", NAME, holder)
    assert grant_and_evict.execute() == [1, 1]
    output, errors = process.communicate(timeout=testbed.TIMEOUT_S)

    assert (process.returncode, "refreshed" in output) == (1, False)
    assert "the lease is lost" in errors


def test_ioredis_does_not_send_an_acquire_again_when_its_connection_breaks(start, client):
    process, _ = start_behind_a_holder(start, client, "ioredis", wait_ms=0)
    [waiter] = client.execute_command("SEM.STATUS", NAME, "FULL")["queue"]
    client.client_kill_filter(_id=waiter["client_id"])
    _, errors = process.communicate(timeout=testbed.TIMEOUT_S)

    assert (process.returncode, "Connection is closed" in errors) == (1, True)
    assert acquires(client) == 2


def test_a_killed_workers_permit_and_order_go_to_the_others(start, client):
    demo = start([sys.executable, EXAMPLES / "stream/demo.py"])
    output, errors = demo.communicate(timeout=180)
    assert demo.returncode == 0, errors

    calling, finished, orphan, peak_after_kill = {}, set(), None, 0
    for worker, event, order in re.findall(r"worker (\d+) (\w+) (?:order )?(\w+)", output):
        if event == "starts":
            calling[worker] = int(order)
        elif event == "finishes":
            finished.add(calling.pop(worker))
        else:
            orphan = calling.pop(worker)
            assert orphan not in finished
        assert len(calling) <= 2, output
        if orphan is not None:
            peak_after_kill = max(peak_after_kill, len(calling))

    assert (finished, peak_after_kill) == (set(range(24)), 2), output
    assert client.xpending("example:orders", "billing")["pending"] == 0
    assert client.info("semaphore")["semaphore_expired"] >= 1


def test_holders_and_waiters_in_go_and_python_go_on_past_a_frozen_primary(start):
    with testbed.sentinels("semaphore.failover-grace 1000") as deployment:
        addresses = ",".join(f"{testbed.HOST}:{each.port}" for each in deployment.sentinels)
        old, *replicas = deployment.nodes

        def both(steps):
            commands = ([*PLAIN[example], str(steps)] for example in ("redigo", "redis-py"))
            return [start(command, {"SENTINELS": addresses}) for command in commands]

        def token_of(process):
            return int(process.stdout.readline().removeprefix("acquired with token "))

        def owners(server):
            status = Client(server.url).semaphore(NAME).details()
            return {lease.owner: lease.expires_at for lease in status.leases}, len(status.queue)

        holders = both(100_000)
        tokens = [token_of(holder) for holder in holders]
        waiters = both(3)
        testbed.wait_until("both wait", lambda: owners(old)[1] == 2)
        for replica in replicas:
            replica.catch_up(old)
        old.freeze()
        new = deployment.successor_of(old)
        inherited = owners(new)[0]

        def all_have_moved():
            leases, waiting = owners(new)
            return waiting == 2 and all(leases[owner] > at for owner, at in inherited.items())

        testbed.wait_until("refreshes and waits on the new primary", all_have_moved)
        assert len(inherited) == 2
        for holder in holders:
            holder.send_signal(signal.SIGINT)
            assert "lost" not in holder.communicate(timeout=testbed.TIMEOUT_S)[1]
        for waiter in waiters:
            assert token_of(waiter) > max(tokens)
            assert waiter.wait(testbed.TIMEOUT_S) == 0
        assert owners(new) == ({}, 0)
        old.thaw()


def test_celery_workers_share_a_limit_and_a_soft_time_limit_leaks_nothing(start, server):
    options = ["--workdir", EXAMPLES / "celery", "-A", "tasks", "worker", "--concurrency", "4"]
    start([sys.executable, "-m", "celery", *options, "--pool", "prefork", "--without-mingle"])
    exports = Client(server.url).semaphore("semaphore:example:exports", limit=2)
    with celery.Celery(broker=server.url, backend=server.url) as app:

        def export(seconds, **options):
            return app.send_task("tasks.export", [seconds], **options)

        def expect_soft_limit(result):
            with pytest.raises(SoftTimeLimitExceeded):
                result.get(testbed.TIMEOUT_S)

        with exports.hold(permits=2):
            expect_soft_limit(export(0, soft_time_limit=0.5))
            results = [export(0.1) for _ in range(8)]
            testbed.wait_until("four waiting workers", lambda: exports.status().waiters == 4)
        spans = [result.get(testbed.TIMEOUT_S) for result in results]
        expect_soft_limit(export(600, soft_time_limit=0.5))

    assert max(sum(began <= at < ended for began, ended in spans) for at, _ in spans) <= 2
    with exports.hold(permits=2, timeout=5):
        assert exports.status().waiters == 0
