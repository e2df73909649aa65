"""The heartbeat, and every way in which a holder learns that its lease is gone."""

import asyncio
import threading

import pytest
import redis
import testbed
from redis_semaphore_native import AcquireTimeoutError, LockLostError, Semaphore
from support import (
    SHORT_LEASE,
    calls_of,
    evict,
    in_thread,
    program,
    queued,
    server_time,
    soon,
    until,
    wait_for_server_time,
)
from testbed import HOST, TIMEOUT_S, wait_until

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


async def test_a_permanent_error_is_a_loss_at_once(form, own_server, config):
    semaphore = form.semaphore(own_server, config(strict_mode=True, **QUICK_BEAT))
    with pytest.raises(LockLostError, match="no permissions"):
        async with form.holding(semaphore):
            admin = redis.Redis(HOST, own_server.port)
            admin.execute_command("ACL", "SETUSER", "default", "-sem.refresh")
            assert await form.lost(semaphore)


@pytest.mark.parametrize("noticed", [True, False], ids=["noticed", "unnoticed"])
async def test_leaving_a_block_after_a_loss_raises(form, server, client, config, noticed):
    semaphore = form.semaphore(server, config())
    with pytest.raises(LockLostError) as raised:
        async with form.holding(semaphore):
            owner = semaphore.identifier
            if noticed:
                evict(client, semaphore)
                assert await form.lost(semaphore)
            else:
                client.delete(semaphore.owners_key)
    assert raised.value.identifier == owner
    async with form.holding(semaphore):
        assert semaphore.is_acquired


async def test_strict_mode_off_leaves_such_a_block_in_silence(form, server, client, config):
    semaphore = form.semaphore(server, config(strict_mode=False))
    for block in (semaphore, semaphore.hold()):
        async with form.holding(block):
            evict(client, semaphore)
            assert await form.lost(semaphore)


def test_a_block_raises_even_if_the_callback_has_released(client, config):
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
    semaphore = Semaphore(client, config(strict_mode=False))
    watcher = in_thread(semaphore.wait_for_lock_lost)
    with semaphore:
        evict(client, semaphore)
        assert watcher.result(TIMEOUT_S) is True


async def test_the_callback_may_be_a_coroutine_function(form, server, client, config):
    loops = []

    async def on_loss(_owner):
        await asyncio.sleep(0)
        loops.append(asyncio.get_running_loop())

    semaphore = form.semaphore(server, config(strict_mode=False), on_loss)
    async with form.holding(semaphore):
        evict(client, semaphore)
        [loop] = await until("the callback", lambda: loops)
    assert (loop is asyncio.get_running_loop()) == form.is_async


def test_a_stuck_or_failing_callback_holds_up_no_heartbeat(client, config, caplog):
    entered, may_leave = threading.Event(), threading.Event()

    def on_loss(_owner):
        entered.set()
        may_leave.wait(TIMEOUT_S)
        raise RuntimeError("broken callback")

    with (
        Semaphore(client, config(2, strict_mode=False), on_loss) as loser,
        Semaphore(client, config(2, **QUICK_BEAT)) as bystander,
    ):
        evict(client, loser)
        assert entered.wait(TIMEOUT_S)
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


def test_a_lease_outlives_native_code_that_holds_the_gil_even_across_a_reconnect(own_server):
    source = """
        import ctypes, sys, redis
        from redis_semaphore_native import Mutex
        provider = redis.UsernamePasswordCredentialProvider("app", "secret")
        client = redis.Redis.from_url(sys.argv[1], credential_provider=provider)
        with Mutex(client, "gil", lock_timeout=float(sys.argv[2])) as mutex:
            print("inside")
            ctypes.PyDLL(None).getchar()
        print("kept")
    """
    admin = redis.Redis(HOST, own_server.port)
    admin.execute_command("ACL SETUSER", "app", "on", ">secret", "~*", "+@all")
    with program(source, own_server.url, SHORT_LEASE) as job:
        assert job.stdout.readline() == "inside\n"
        wait_until("a refresh", lambda: calls_of(admin, "sem.refresh"))
        assert admin.client_kill_filter(user="app") == 3
        wait_for_server_time(admin, server_time(admin) + SHORT_LEASE * 1.2)
        assert job.communicate("\n", timeout=TIMEOUT_S)[0] == "kept\n"
