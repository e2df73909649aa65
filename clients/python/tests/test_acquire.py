"""Taking, renewing and releasing a lease."""

import asyncio
import os
import socket
from datetime import timedelta

import pytest
from redis_semaphore_native import (
    AcquireError,
    AcquireResult,
    AcquireTimeoutError,
    AlreadyAcquiredError,
    LockState,
    MixedModeError,
    Mutex,
    NotAcquiredError,
    ReacquirePolicy,
    Semaphore,
)
from support import (
    Form,
    calls_of,
    evict,
    is_idle,
    queued,
    server_time,
    soon,
    until,
    wait_until_idle,
)
from testbed import wait_until


async def test_a_grant_shows_in_the_result_the_properties_and_the_keys(
    form, server, client, config
):
    semaphore = form.semaphore(server, config(3))
    before = server_time(client)
    result = await form.acquire(semaphore)

    assert result
    assert (result.success, result.used_slots, result.slot) == (True, 1, None)
    assert result.identifier == semaphore.identifier
    assert result.identifier.startswith(f"{socket.gethostname()}:{os.getpid()}:")
    assert result.fencing_token == semaphore.fencing_token == int(client.get(semaphore.fencing_key))
    assert result.expires_at == client.zscore(semaphore.owners_key, result.identifier) / 1000
    assert before + 29.99 < result.expires_at < server_time(client) + 30.01
    assert (semaphore.is_acquired, semaphore.is_lost) == (True, False)

    assert await form.release(semaphore) is True
    assert (semaphore.identifier, semaphore.fencing_token) == (None, None)
    assert semaphore.state is LockState.RELEASED
    assert client.zcard(semaphore.owners_key) == 0


async def test_each_acquisition_has_a_new_owner_and_a_higher_token(form, server, config):
    semaphore = form.semaphore(server, config())
    async with form.holding(semaphore) as entered:
        assert entered is semaphore
        owner, token = semaphore.identifier, semaphore.fencing_token
    async with form.holding(semaphore):
        assert semaphore.identifier != owner
        assert semaphore.fencing_token > token


async def test_a_refusal_says_how_many_permits_are_in_use(form, server, client, config):
    with Semaphore(client, config(5, permits=4)):
        refused = await form.acquire(form.semaphore(server, config(5, permits=2)), blocking=False)
    assert not refused
    assert refused == AcquireResult(False, None, None, None, used_slots=4)


async def test_a_mutex_admits_one(form, server, client, name):
    mutex = Mutex(form.client(server), name)
    async with form.holding(mutex):
        assert client.zcard(f"mutex:{name}:owners") == 1
        assert not Mutex(client, name).acquire(blocking=False).success


async def test_a_timeout_raises_and_leaves_the_queue(form, server, client, config):
    with Semaphore(client, config()) as holder:
        with pytest.raises(AcquireTimeoutError, match=r"within 0\.2 s"):
            await form.acquire(form.semaphore(server, config(acquire_timeout=0.2)))
        await queued(holder, 0)
    wait_until("an idle semaphore", lambda: is_idle(holder))


async def test_waiters_enter_by_priority_and_then_by_arrival(form, server, client, config):
    holder = Semaphore(client, config())
    holder.acquire()
    waiters = [form.semaphore(server, config(priority=priority)) for priority in (0, 0, 7, -1)]
    calls = []
    for waiter in waiters:
        calls.append(form.start("acquire", waiter))
        await queued(holder, len(calls))
    holder.release()
    for turn in (2, 0, 1, 3):
        await soon(calls[turn])
        await form.release(waiters[turn])


async def test_slots_are_the_lowest_free_numbers(form, server, config):
    a, b, c = (form.semaphore(server, config(3, slot=True)) for _ in range(3))
    assert [(await form.acquire(semaphore)).slot for semaphore in (a, b)] == [0, 1]
    await form.release(a)
    async with form.holding(c):
        assert (a.slot, b.slot, c.slot) == (None, 1, 0)
    await form.release(b)


async def test_permits_that_can_never_fit_are_an_error(form, server, config):
    with pytest.raises(AcquireError, match="PERMITS 3 can never fit"):
        await form.acquire(form.semaphore(server, config(2, permits=3)))


@pytest.mark.parametrize("command", ["SEM.RELEASE", "SEM.RESET"])
async def test_an_operator_can_end_a_wait(form, server, client, config, command):
    with Semaphore(client, config(strict_mode=False)) as holder:
        call = form.start("acquire", form.semaphore(server, config()))
        await queued(holder)
        owner = [holder.status().waiters[0].identifier] if command == "SEM.RELEASE" else []
        client.execute_command(command, holder.config.key, *owner)
        with pytest.raises(AcquireError, match=r"cancelled on the server|was reset"):
            await soon(call)


async def test_acquiring_again_renews_with_a_new_token_and_no_hold_count(form, server, config):
    semaphore = form.semaphore(server, config(2, slot=True))
    first, second = await form.acquire(semaphore), await form.acquire(semaphore)
    assert (second.identifier, second.used_slots, second.slot) == (first.identifier, 1, 0)
    assert semaphore.fencing_token == second.fencing_token > first.fencing_token
    assert await form.refresh(semaphore)
    assert await form.release(semaphore)
    assert is_idle(semaphore)


async def test_a_renewal_does_not_hide_an_eviction(form, server, client, config):
    losses = []
    semaphore = form.semaphore(server, config(), losses.append)
    first = await form.acquire(semaphore)
    evict(client, semaphore)
    assert (await form.acquire(semaphore)).identifier != first.identifier
    assert await until("the callback", lambda: losses) == [first.identifier]
    assert await form.release(semaphore)


async def test_the_forbid_policy_refuses_a_second_acquire(form, server, config):
    semaphore = form.semaphore(server, config(2, reacquire_policy=ReacquirePolicy.FORBID))
    async with form.holding(semaphore):
        with pytest.raises(AlreadyAcquiredError):
            await form.acquire(semaphore)
        assert semaphore.is_acquired


async def test_a_refresh_moves_the_expiry_and_keeps_the_token(form, server, client, config):
    semaphore = form.semaphore(server, config())
    assert await form.refresh(semaphore) is False
    granted = await form.acquire(semaphore)
    wait_until("a later moment", lambda: server_time(client) > granted.expires_at - 29.99)
    assert await form.refresh(semaphore) is True
    [holder] = semaphore.status().holders
    assert holder.expires_at > granted.expires_at
    assert holder.fencing_token == granted.fencing_token
    await form.release(semaphore)


async def test_a_release_needs_a_lease(form, server, config):
    semaphore = form.semaphore(server, config())
    async with form.holding(semaphore):
        await form.release(semaphore)
    with pytest.raises(NotAcquiredError):
        await form.release(semaphore)


async def test_a_failing_block_releases(form, server, config):
    semaphore = form.semaphore(server, config())
    with pytest.raises(ZeroDivisionError):
        async with form.holding(semaphore):
            raise ZeroDivisionError
    assert is_idle(semaphore)


async def test_a_lease_ends_in_the_form_that_took_it(client, config):
    semaphore = Semaphore(client, config())
    with semaphore:
        for call in (semaphore.aacquire, semaphore.arelease):
            with pytest.raises(MixedModeError):
                await call()
    async with semaphore:
        for call in (semaphore.acquire, semaphore.release):
            with pytest.raises(MixedModeError):
                call()


async def test_a_free_semaphore_costs_one_command_each_way(form, own_server, config):
    async with form.holding(form.semaphore(own_server, config())):
        pass
    with Form(is_async=False).client(own_server) as client:
        commands = ("sem.acquire", "sem.release", "sem.status", "sem.refresh")
        assert [calls_of(client, command) for command in commands] == [1, 1, 0, 0]


async def test_a_set_limit_cannot_let_two_into_a_mutex(form, server, name):
    mutex = Mutex(form.client(server), name)
    mutex.set_limit(2)
    for acquire in (lambda: form.acquire(mutex), lambda: form.acquire(mutex.hold())):
        with pytest.raises(AcquireError, match="set limit of 2"):
            await acquire()
    wait_until_idle(mutex)


async def test_a_refusal_from_a_subclass_keeps_the_block_from_running(form, client, config):
    class NonBlocking(Semaphore):
        def acquire(self, blocking=False):
            return super().acquire(blocking)

        async def aacquire(self, blocking=False):
            return await asyncio.create_task(super().aacquire(blocking))

    semaphore = NonBlocking(client, config())
    with Semaphore(client, config()), pytest.raises(AcquireError, match="was not acquired"):
        async with form.holding(semaphore):
            pytest.fail("the block ran")
    async with form.holding(semaphore):
        assert semaphore.is_acquired
    assert is_idle(semaphore)


async def test_a_block_ends_the_lease_that_its_body_took_in_place_of_its_own(form, client, config):
    semaphore = Semaphore(client, config())
    async with form.holding(semaphore):
        await form.release(semaphore)
        await form.acquire(semaphore)
    assert is_idle(semaphore)


def test_durations_may_be_timedeltas_and_a_timeout_of_0_tries_once(client, config):
    semaphore = Semaphore(client, config(lock_timeout=timedelta(minutes=2), acquire_timeout=0))
    with semaphore:
        [holder] = semaphore.status().holders
        assert holder.expires_at - holder.acquired_at == pytest.approx(120, abs=0.01)
        with pytest.raises(AcquireTimeoutError):
            Semaphore(client, semaphore.config).acquire()
        assert semaphore.wait_for_lock_lost(timedelta(milliseconds=1)) is False
