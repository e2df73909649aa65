"""Many threads and tasks on one client, or on one semaphore object."""

import asyncio
import gc
import threading

import pytest
import redis
from redis_semaphore_native import NotAcquiredError, Semaphore
from support import (
    evict,
    in_thread,
    is_idle,
    queued,
    server_time,
    soon,
    until,
)
from testbed import HOST, PATIENCE_S, wait_until


def test_one_thread_waits_while_another_releases_through_one_connection(server, config):
    client = redis.Redis(HOST, server.port, single_connection_client=True, max_connections=1)
    waiter = Semaphore(client, config())
    with Semaphore(client, config()) as holder:
        call = in_thread(waiter.acquire)
        wait_until("a waiter", lambda: holder.status().waiters)
        assert client.ping()
    assert call.result(PATIENCE_S).success
    assert waiter.release()


async def test_150_waiters_cost_the_holder_neither_its_lease_nor_its_pool(
    form, server, client, config
):
    shared = form.client(server)
    holder = Semaphore(shared, config(lock_timeout=600, refresh_interval=0.1))
    await form.acquire(holder)
    waiters = [Semaphore(shared, config()) for _ in range(150)]
    calls = {form.start("acquire", waiter): waiter for waiter in waiters}
    await queued(holder, 150)

    crowded_at = server_time(client)
    await until("a refresh", lambda: holder.status(1).holders[0].expires_at > crowded_at + 600)
    assert await shared.ping() if form.is_async else shared.ping()
    assert await form.release(holder)
    while calls:
        [call], _ = await soon(asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED))
        assert await form.release(calls.pop(call))


def test_ten_threads_on_one_object_never_exceed_its_limit(client, config):
    semaphore = Semaphore(client, config(2))
    inside, tokens, may_leave = set(), set(), threading.Semaphore(0)

    def work(number):
        with semaphore:
            inside.add(number)
            tokens.add(semaphore.fencing_token)
            crowd = len(inside)
            assert may_leave.acquire(timeout=PATIENCE_S)
            inside.remove(number)
        return crowd

    threads = [in_thread(work, number) for number in range(10)]
    wait_until("2 in, 8 out", lambda: (len(inside), semaphore.status().waiter_count) == (2, 8))
    may_leave.release(10)
    assert max(thread.result(PATIENCE_S) for thread in threads) == 2
    assert len(tokens) == 10
    assert is_idle(semaphore)


async def test_tasks_on_one_object_have_their_own_leases_and_losses(client, config):
    semaphore = Semaphore(client, config(2, refresh_interval=0.05))
    may_leave = asyncio.Event()

    async def owner_seen_by_a_child():
        return semaphore.identifier

    async def work():
        async with semaphore:
            assert await asyncio.create_task(owner_seen_by_a_child()) == semaphore.identifier
            watcher = asyncio.create_task(semaphore.await_lock_lost())
            await may_leave.wait()
            seen = (semaphore.is_lost, watcher.done())
            watcher.cancel()
            return seen

    async with semaphore:
        other = asyncio.create_task(work())
        await until("two holders", lambda: semaphore.status().used_slots == 2)
        evict(client, semaphore)
        assert await semaphore.await_lock_lost(PATIENCE_S)
        may_leave.set()
        assert await soon(other) == (False, False)


def test_a_refused_thread_cannot_release_anothers_lease(client, config):
    semaphore = Semaphore(client, config())

    def try_then_release():
        assert not semaphore.acquire(blocking=False).success
        assert not semaphore.is_acquired
        semaphore.release()

    with semaphore:
        with pytest.raises(NotAcquiredError):
            in_thread(try_then_release).result(PATIENCE_S)
        assert semaphore.refresh()


def test_another_thread_may_release_the_only_lease_but_not_guess_among_two(client, config):
    semaphore = Semaphore(client, config(2))
    with semaphore:
        in_thread(semaphore.acquire).result(PATIENCE_S)
        with pytest.raises(NotAcquiredError, match="several others do"):
            in_thread(semaphore.release).result(PATIENCE_S)
    assert in_thread(semaphore.release).result(PATIENCE_S)
    assert is_idle(semaphore)


async def test_connections_are_shared_by_pool_and_close_with_it(form, own_server, config):
    admin = redis.Redis(HOST, own_server.port)
    pool = form.redis.ConnectionPool(host=HOST, port=own_server.port, client_name="shop")

    def connections():
        gc.collect()
        return [entry for entry in admin.client_list() if entry["name"] == "shop"]

    for _ in range(5):
        async with form.holding(Semaphore(form.redis.Redis(connection_pool=pool), config())):
            pass
    assert len(connections()) == 1
    del pool
    await until("closed connections", lambda: not connections())
