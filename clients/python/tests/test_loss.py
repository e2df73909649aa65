"""The heartbeat, and every way in which a holder learns that its lease is gone."""

import asyncio
import threading

import pytest
import redis
import testbed
from redis_semaphore_native import AcquireTimeoutError, CommandDeniedError, LockLostError, Semaphore
from support import (
    SHORT_LEASE,
    evict,
    in_thread,
    is_idle,
    queued,
    server_time,
    soon,
    until,
    wait_for_server_time,
)
from testbed import HOST, PATIENCE_S, wait_until

# The deadline is too far off to explain a loss within a test.
QUICK_BEAT = {"lock_timeout": 600, "refresh_interval": 0.05}


async def test_the_lease_outlives_its_ttl_while_the_event_loop_is_blocked(
    form, server, client, config
):
    semaphore = form.semaphore(server, config(lock_timeout=SHORT_LEASE))
    granted = await form.acquire(semaphore)
    wait_for_server_time(client, granted.expires_at + SHORT_LEASE / 2)
    assert semaphore.is_acquired
    assert await form.release(semaphore)


async def test_a_wait_longer_than_the_ttl_gives_a_full_lease(form, server, client, config):
    waiter = form.semaphore(server, config(lock_timeout=SHORT_LEASE))
    with Semaphore(client, config()) as holder:
        call = form.start("acquire", waiter)
        await queued(holder)
        await until("a long wait", lambda: holder.status().waiters[0].waited > SHORT_LEASE)
    await soon(call)
    assert await form.release(waiter)


async def test_a_refused_refresh_is_a_loss(form, server, client, config):
    losses = []
    semaphore = form.semaphore(server, config(**QUICK_BEAT), losses.append)
    granted = await form.acquire(semaphore)
    assert await form.lost(semaphore, timeout=0.01) is False
    evict(client, semaphore)

    assert await form.lost(semaphore) is True
    assert (semaphore.is_lost, semaphore.is_acquired) == (True, False)
    assert semaphore.fencing_token == granted.fencing_token
    assert await form.lost(semaphore, timeout=0) is True
    assert await form.refresh(semaphore) is False
    assert await form.release(semaphore) is False
    assert not semaphore.is_lost
    assert await until("the callback", lambda: losses) == [granted.identifier]


async def test_a_refresh_never_extends_another_grant_to_the_same_owner(
    form, server, client, config
):
    semaphore = form.semaphore(server, config())
    async with form.holding(semaphore):
        key, owner = semaphore.config.key, semaphore.identifier
        client.execute_command("SEM.ACQUIRE", key, "LIMIT", 1, "OWNER", owner)
        assert await form.refresh(semaphore) is False


async def test_a_permanent_error_is_a_loss_at_once(form, own_server, config):
    semaphore = form.semaphore(own_server, config(strict_mode=True, **QUICK_BEAT))
    with pytest.raises(LockLostError, match="no permissions"):
        async with form.holding(semaphore):
            admin = redis.Redis(HOST, own_server.port)
            admin.execute_command("ACL", "SETUSER", "default", "-sem.refresh")
            assert await form.lost(semaphore)


async def test_a_denied_manual_refresh_raises_and_is_a_loss(form, own_server, config):
    redis.Redis(HOST, own_server.port).execute_command("ACL", "SETUSER", "default", "-sem.refresh")
    semaphore = form.semaphore(own_server, config())
    async with form.holding(semaphore):
        with pytest.raises(CommandDeniedError):
            await form.refresh(semaphore)
        assert semaphore.is_lost


async def test_transient_errors_are_retried(form, own_server, config):
    admin = redis.Redis(HOST, own_server.port)
    semaphore = form.semaphore(own_server, config(**QUICK_BEAT))
    await form.acquire(semaphore)
    admin.config_set("min-replicas-to-write", 1)

    def refusals():
        return admin.info("stats")["total_error_replies"]

    earlier = refusals()
    wait_until("several refused refreshes", lambda: refusals() >= earlier + 3)
    expiry = semaphore.status().expires_at
    admin.config_set("min-replicas-to-write", 0)
    wait_until("a refresh", lambda: semaphore.status().expires_at > expiry)
    assert await form.release(semaphore)


async def test_a_cut_off_holder_is_told_before_the_server_lets_the_lease_go(
    form, proxy, client, config
):
    semaphore = form.semaphore(proxy, config(lock_timeout=10), socket_timeout=600)
    await form.acquire(semaphore)
    proxy.hang()
    assert await form.lost(semaphore)
    told_at = server_time(client)
    assert told_at < client.zscore(semaphore.owners_key, semaphore.identifier) / 1000
    assert await form.release(semaphore) is False


async def test_a_late_reply_does_not_undo_a_loss(form, proxy, client, config):
    semaphore = form.semaphore(proxy, config(lock_timeout=SHORT_LEASE), socket_timeout=600)
    await form.acquire(semaphore)
    proxy.hold_replies()
    assert await form.lost(semaphore)
    proxy.resume()
    assert await form.refresh(semaphore) is False
    wait_until("the lease to lapse", lambda: is_idle(semaphore))
    assert semaphore.is_lost


async def test_a_refresh_that_lands_after_the_release_is_no_loss(form, own_server, config, caplog):
    admin = redis.Redis(HOST, own_server.port)
    semaphore = form.semaphore(own_server, config(**QUICK_BEAT), socket_timeout=600)
    owner = (await form.acquire(semaphore)).identifier
    admin.client_pause(600_000, all=False)
    await until("a refresh in flight", lambda: admin.info()["blocked_clients"] == 1)
    release = form.start("release", semaphore)
    await until("a release in flight", lambda: admin.info()["blocked_clients"] == 2)

    # The server would resume the two in order, so this stands in for the release overtaking.
    overtake = admin.pipeline(transaction=False).client_unpause()
    overtake.execute_command("SEM.RELEASE", semaphore.config.key, owner).execute()
    await soon(release)
    assert admin.info("semaphore")["semaphore_refresh_lost"] == 1
    await form.status(semaphore)
    assert owner not in caplog.text


@pytest.mark.parametrize("noticed", [True, False], ids=["noticed", "unnoticed"])
async def test_leaving_a_strict_block_after_a_loss_raises(form, server, client, config, noticed):
    beat = QUICK_BEAT if noticed else {}
    semaphore = form.semaphore(server, config(strict_mode=True, **beat))
    with pytest.raises(LockLostError) as raised:
        async with form.holding(semaphore):
            owner = semaphore.identifier
            evict(client, semaphore)
            assert not noticed or await form.lost(semaphore)
    assert raised.value.identifier == owner
    async with form.holding(semaphore):
        assert semaphore.is_acquired


def test_a_strict_block_raises_even_if_the_callback_has_released(client, config):
    semaphore = Semaphore(
        client, config(strict_mode=True, **QUICK_BEAT), lambda _: semaphore.release()
    )
    with pytest.raises(LockLostError), semaphore:
        evict(client, semaphore)
        wait_until("the callback's release", lambda: semaphore.identifier is None)


async def test_a_loss_does_not_hide_the_blocks_own_error(form, server, client, config):
    semaphore = form.semaphore(server, config(strict_mode=True))
    with pytest.raises(ZeroDivisionError):
        async with form.holding(semaphore):
            evict(client, semaphore)
            raise ZeroDivisionError


async def test_strict_mode_refuses_to_go_on_until_the_release(form, server, client, config):
    semaphore = form.semaphore(server, config(strict_mode=True))
    await form.acquire(semaphore)
    evict(client, semaphore)
    for call in (form.refresh, form.acquire):
        with pytest.raises(LockLostError):
            await call(semaphore)
    assert await form.release(semaphore) is False


def test_a_watcher_may_start_before_the_acquire(client, config):
    semaphore = Semaphore(client, config(**QUICK_BEAT))
    watcher = in_thread(semaphore.wait_for_lock_lost)
    with semaphore:
        evict(client, semaphore)
        assert watcher.result(PATIENCE_S) is True


async def test_the_callback_may_be_a_coroutine_function(form, server, client, config):
    loops = []

    async def on_loss(_owner):
        await asyncio.sleep(0)
        loops.append(asyncio.get_running_loop())

    semaphore = form.semaphore(server, config(**QUICK_BEAT), on_loss)
    async with form.holding(semaphore):
        evict(client, semaphore)
        [loop] = await until("the callback", lambda: loops)
    assert (loop is asyncio.get_running_loop()) == form.is_async


def test_a_stuck_or_failing_callback_holds_up_no_heartbeat(client, config, caplog):
    entered, may_leave = threading.Event(), threading.Event()

    def on_loss(_owner):
        entered.set()
        may_leave.wait(PATIENCE_S)
        raise RuntimeError("broken callback")

    with (
        Semaphore(client, config(2, **QUICK_BEAT), on_loss) as loser,
        Semaphore(client, config(2, **QUICK_BEAT)) as bystander,
    ):
        evict(client, loser)
        assert entered.wait(PATIENCE_S)
        expiry = bystander.status().expires_at
        wait_until("a refresh", lambda: bystander.status().expires_at > expiry)
        may_leave.set()
        wait_until("the log entry", lambda: "broken callback" in caplog.text)


async def test_a_restart_that_forgot_the_lease_is_a_loss_and_a_grace_period(form, config):
    with testbed.server("semaphore.failover-grace 600000", 'save ""') as server:
        holder, other = (form.semaphore(server, config(**QUICK_BEAT)) for _ in range(2))
        await form.acquire(holder)
        server.kill()
        server.restart()
        assert await form.lost(holder)
        refusal = await form.acquire(other, blocking=False)
        assert not refusal.success and refusal.grace > 400
        status = await form.status(other)
        assert (status.grace > 0, status.used_slots, status.available) == (True, 0, 0)
        assert refusal.grace_reason == status.grace_reason
        with pytest.raises(AcquireTimeoutError, match="in a grace period for another"):
            await form.acquire(form.semaphore(server, config(acquire_timeout=0.1)))

        call = form.start("acquire", waiter := form.semaphore(server, config()))
        await queued(other)
        redis.Redis(HOST, server.port).execute_command("SEM.ENDGRACE")
        await soon(call)
        assert await form.release(waiter)
