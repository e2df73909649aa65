"""Runs each example as a user would, against a real server."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import celery
import pytest
import redis
import testbed
from celery.exceptions import SoftTimeLimitExceeded
from redis_semaphore_native import Semaphore, SemaphoreConfig

EXAMPLES = Path(__file__).resolve().parents[1]
NAME = "semaphore:reports"
PLAIN = {
    "redis-cli": [EXAMPLES / "plain/with_redis_cli.sh"],
    "redis-py": [sys.executable, EXAMPLES / "plain/with_redis_py.py"],
    "ioredis": ["node", EXAMPLES / "plain/with_ioredis.mjs"],
}


@pytest.fixture
def server():
    with testbed.server() as server:
        yield server


@pytest.fixture
def client(server):
    with redis.Redis.from_url(server.url, protocol=3, decode_responses=True) as client:
        yield client


@pytest.fixture
def start(server, tmp_path):
    (tmp_path / "redis-cli").symlink_to(testbed.cli_path())
    environment = {
        **os.environ,
        "REDIS_URL": server.url,
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
    }
    started = []

    def start(command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(
            subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        # With the workers that it has forked.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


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
    # Longer than the 5 s timeout that the examples give their other calls.
    process, _ = start_behind_a_holder(start, client, example, wait_ms=5500)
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
    assert client.info("commandstats")["cmdstat_sem.acquire"]["calls"] == 2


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


def test_tenants_keep_to_every_limit_and_a_quiet_one_passes_a_backlog(start):
    demo = start([sys.executable, EXAMPLES / "tenants/demo.py"])
    output, errors = demo.communicate(timeout=180)
    assert demo.returncode == 0, errors

    assert "the API got 2000 noisy calls" in output
    peaks = [tuple(map(int, found)) for found in re.findall(r"at most (\d+) of (\d+)", output)]
    assert len(peaks) == 4 and all(0 < peak <= limit for peak, limit in peaks), output
    quiet = [tuple(map(int, found)) for found in re.findall(r"though (\d+) .*; (\d+) of", output)]
    assert max(waiting for waiting, _ in quiet) > 1000, output
    # The noisy tenant's five that were admitted, and as many whose grants were on their way.
    assert max(passed for _, passed in quiet) <= 10, output


def test_celery_workers_share_a_limit_and_a_soft_time_limit_leaks_nothing(start, server):
    options = ["--workdir", EXAMPLES / "celery", "-A", "tasks", "worker", "--concurrency", "4"]
    start([sys.executable, "-m", "celery", *options, "--pool", "prefork", "--without-mingle"])
    exports = Semaphore(server.url, SemaphoreConfig("example:exports", limit=2))
    with celery.Celery(broker=server.url, backend=server.url) as app:

        def export(seconds, **options):
            return app.send_task("tasks.export", [seconds], **options)

        def expect_soft_limit(result):
            with pytest.raises(SoftTimeLimitExceeded):
                result.get(testbed.TIMEOUT_S)

        with exports.hold(permits=2):
            expect_soft_limit(export(0, soft_time_limit=0.5))
            results = [export(0.1) for _ in range(8)]
            testbed.wait_until("four waiting workers", lambda: exports.status().waiter_count == 4)
        spans = [result.get(testbed.TIMEOUT_S) for result in results]
        expect_soft_limit(export(600, soft_time_limit=0.5))

    assert max(sum(began <= at < ended for began, ended in spans) for at, _ in spans) <= 2
    with exports.hold(permits=2, timeout=5):
        assert exports.status().waiter_count == 0
