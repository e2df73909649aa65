"""Looking at a semaphore, and setting its limit."""

import math

import pytest
from redis_semaphore_native import Holder, PermanentBackendError, Semaphore, SemaphoreStatus
from support import queued, server_time, soon, wait_for_server_time


async def test_an_unused_semaphore_shows_the_configured_limit(form, server, config, name):
    status = await form.status(form.semaphore(server, config(4)))
    assert status == SemaphoreStatus(name, limit=4, used_slots=0, available=4, is_owner=False)


async def test_status_lists_holders_and_waiters(form, server, client, config):
    holder = form.semaphore(server, config(3, permits=2))
    waiter = form.semaphore(server, config(3, permits=3, priority=5))
    granted = await form.acquire(holder)
    call = form.start("acquire", waiter)
    await queued(holder)

    status = await form.status(holder)
    assert (status.limit, status.used_slots, status.available) == (3, 2, 1)
    assert (status.is_owner, status.expires_at) == (True, granted.expires_at)
    assert (status.holder_count, status.waiter_count) == (1, 1)
    since = pytest.approx(granted.expires_at - 30, abs=0.002)
    assert status.holders == (
        Holder(granted.identifier, granted.fencing_token, 2, since, granted.expires_at, None),
    )
    assert not (await form.status(waiter)).is_owner

    await form.release(holder)
    [listed] = status.waiters
    assert (listed.permits, listed.priority) == (3, 5)
    assert listed.identifier == (await soon(call)).identifier
    await form.release(waiter)


def test_status_shows_the_leases_of_other_clients(client, config):
    semaphore = Semaphore(client, config(3))
    client.execute_command(
        "SEM.ACQUIRE", semaphore.config.key, "LIMIT", 3, "OWNER", b"\xff", "PERSIST", "SLOT"
    )
    client.zadd(semaphore.owners_key, {"lua": int((server_time(client) + 600) * 1000)})
    lua, lasting = semaphore.status().holders
    assert (lua.identifier, lua.fencing_token, lua.acquired_at) == ("lua", None, None)
    assert (lasting.identifier, lasting.expires_at, lasting.slot) == ("\\xff", math.inf, 0)
    shortened = semaphore.status(count=1)
    assert (shortened.holders, shortened.holder_count) == ((lua,), 2)


async def test_cleanup_counts_the_lapsed_leases(form, server, client, config):
    semaphore = form.semaphore(server, config(2, lock_timeout=600))
    async with form.holding(semaphore):
        expiry = server_time(client) + 0.01
        client.zadd(semaphore.owners_key, {"gone": int(expiry * 1000)})
        wait_for_server_time(client, expiry)
        assert [await form.cleanup(semaphore), await form.cleanup(semaphore)] == [1, 0]


async def test_a_set_limit_overrides_the_config(form, server, config):
    semaphore = form.semaphore(server, config(1, permits=3))
    assert await form.set_limit(semaphore, 2) is True
    assert await form.set_limit(semaphore, 9, only_if_unset=True) is False
    assert await form.change_limit(semaphore, 2) == 4
    async with form.holding(semaphore):
        status = await form.status(semaphore)
    assert (status.limit, status.limit_is_set, status.available) == (4, True, 1)
    assert [await form.unset_limit(semaphore), await form.unset_limit(semaphore)] == [True, False]
    assert (await form.status(semaphore)).limit == 1


async def test_without_a_limit_of_its_own_a_caller_needs_the_set_one(form, server, config):
    semaphore = form.semaphore(server, config(None))
    with pytest.raises(PermanentBackendError, match="call set_limit first"):
        await form.acquire(semaphore)
    await form.set_limit(semaphore, 0)
    call = form.start("acquire", waiter := form.semaphore(server, config(None)))
    await queued(semaphore)
    await form.set_limit(semaphore, 1)
    assert (await soon(call)).success
    await form.release(waiter)
