"""The explicit lease: as a block, as a decorator and by hand."""

import asyncio
import inspect
import subprocess
import sys
from datetime import timedelta

import pytest
from redis_semaphore_native import AcquireTimeoutError, LockLostError, Semaphore
from support import evict, in_thread, is_idle, queued, soon
from testbed import TIMEOUT_S


async def test_a_lease_describes_its_grant(form, server, config):
    semaphore = Semaphore(server.url, config(5))
    async with form.holding(semaphore.hold(permits=2, label="report 7")) as lease:
        [holder] = semaphore.status().holders
        assert (holder.identifier, holder.fencing_token) == (lease.identifier, lease.token)
        assert lease.identifier.endswith(":report 7")
        assert (lease.permits, holder.permits, lease.slot, lease.slots) == (2, 2, None, ())
        async with form.holding(semaphore.hold(slot=True)) as inner:
            assert (inner.slot, inner.is_held) == (0, True)
    assert (lease.is_held, lease.is_lost, lease.token) == (False, False, holder.fencing_token)
    assert is_idle(semaphore)


@pytest.mark.parametrize("timeout", [0, 0.05, timedelta(milliseconds=50)], ids=str)
async def test_a_timeout_raises_and_the_block_does_not_run(form, client, config, timeout):
    with Semaphore(client, config()) as semaphore, pytest.raises(AcquireTimeoutError):
        async with form.holding(semaphore.hold(timeout=timeout)):
            pytest.fail("the block ran")


async def test_options_override_the_config(form, client, config):
    semaphore = Semaphore(client, config(3, permits=3, priority=4, acquire_timeout=0))
    with semaphore:
        with pytest.raises(AcquireTimeoutError):
            await form.acquire(semaphore.hold())
        call = form.start("acquire", semaphore.hold(1, timeout=None, priority=-2))
        await queued(semaphore)
        [waiter] = semaphore.status().waiters
        assert (waiter.permits, waiter.priority) == (1, -2)
    assert await form.release(await soon(call))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("permits", 0),
        ("timeout", -1),
        ("timeout", "5s"),
        ("priority", 0.5),
        ("label", ""),
        ("group", 7),
        ("group_limit", 5),
        ("also", ["name"]),
        ("timout", 1),
    ],
)
def test_a_bad_option_is_named(client, config, option, value):
    with pytest.raises((ValueError, TypeError), match=option):
        Semaphore(client, config()).hold(**{option: value})


async def test_a_lease_tells_of_its_loss(form, client, config):
    semaphore = Semaphore(client, config())
    with pytest.raises(LockLostError) as raised:
        async with form.holding(semaphore.hold()) as lease:
            lease.check()
            assert (lease.wait_lost(0), await lease.await_lost(0.01)) == (False, False)
            watchers = [asyncio.wrap_future(in_thread(lease.wait_lost)), lease.await_lost()]
            evict(client, semaphore)
            assert await soon(asyncio.gather(*watchers)) == [True, True]
    assert raised.value.identifier == lease.identifier
    assert lease.is_lost and lease.loss in str(raised.value)
    with pytest.raises(LockLostError):
        lease.check()


def test_a_revoked_lease_is_lost_and_counts_until_its_release(client, config):
    semaphore = Semaphore(client, config())
    lease = semaphore.hold().acquire()
    client.execute_command("SEM.REVOKE", semaphore.config.key, lease.identifier)
    assert lease.wait_lost(TIMEOUT_S) and "revoked" in lease.loss
    assert [holder.revoked for holder in semaphore.status().holders] == [True]
    assert lease.release() is False
    assert is_idle(semaphore)


async def test_any_thread_or_task_may_release_and_a_repeat_does_nothing(form, client, config):
    semaphore = Semaphore(client, config())
    async with form.holding(semaphore.hold()) as lease:
        watcher = asyncio.ensure_future(lease.await_lost())
        assert await soon(form.start("release", lease))
        assert await soon(watcher) is False
        successor = await form.acquire(semaphore.hold(timeout=0))
    assert lease.release() and semaphore.status().used_slots == 1
    assert in_thread(successor.release).result(TIMEOUT_S)


async def test_a_decorator_holds_for_the_whole_call_of_each_kind_of_function(client, config):
    semaphore = Semaphore(client, config())
    hold = semaphore.hold(timeout=0)

    def used():
        return semaphore.status().used_slots

    @hold
    def plain(number):
        """Its text."""
        return number, used(), semaphore.is_acquired

    @hold
    async def coroutine():
        await asyncio.sleep(0)
        return used()

    @hold
    def generator():
        yield (yield used())

    @hold
    async def async_generator():
        try:
            yield (yield used())
        except ZeroDivisionError:
            yield used()

    assert (plain(7), plain.__doc__, used()) == ((7, 1, True), "Its text.", 0)
    assert (await coroutine(), used()) == (1, 0)
    rows = generator()
    assert (used(), next(rows), rows.send("x"), list(rows), used()) == (0, 1, "x", [], 0)
    rows = async_generator()
    assert [await anext(rows), await rows.asend("x")] == [1, "x"]
    assert await rows.athrow(ZeroDivisionError()) == 1
    await rows.aclose()
    assert used() == 0
    assert inspect.iscoroutinefunction(coroutine) and inspect.isgeneratorfunction(generator)
    assert inspect.isasyncgenfunction(async_generator)


TYPED = """
from typing_extensions import assert_type
from redis_semaphore_native import Lease, Mutex

mutex = Mutex("redis://127.0.0.1", "report")
with mutex.hold(slot=True, timeout=1) as lease:
    assert_type(lease.token, int)
    assert_type(lease.slot, int)
other: Lease = mutex.hold().acquire()
assert_type(other.slot, int | None)
mutex.hold(timeout="1s")  # type: ignore[call-overload]

@mutex.hold()
def double(number: int) -> int:
    with mutex as same:
        assert_type(same, Mutex)
        return number * 2

assert_type(double(1), int)
"""


def test_a_type_checker_sees_the_real_types(tmp_path):
    (tmp_path / "user.py").write_text(TYPED)
    subprocess.run([sys.executable, "-m", "mypy", "--strict", "user.py"], cwd=tmp_path, check=True)
