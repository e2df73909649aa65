"""Many threads and tasks on one client, or on one semaphore object."""

import asyncio
import contextvars
import copy
import gc
import multiprocessing
import pickle
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, ExitStack
from operator import methodcaller

import pytest
import redis
from redis_semaphore_native import (
    AlreadyAcquiredError,
    CommandDeniedError,
    Mutex,
    NotAcquiredError,
    RateLimiter,
    Semaphore,
)
from support import (
    evict,
    in_thread,
    is_idle,
    soon,
    until,
    wait_until_idle,
)
from testbed import HOST, TIMEOUT_S, wait_until


def test_one_thread_waits_while_another_releases_through_one_connection(server, config):
    client = redis.Redis(HOST, server.port, single_connection_client=True, max_connections=1)
    waiter = Semaphore(client, config())
    with Semaphore(client, config()) as holder:
        call = in_thread(waiter.acquire)
        wait_until("a waiter", lambda: holder.status().waiters)
        assert client.ping()
    assert call.result(TIMEOUT_S).success
    assert waiter.release()


def test_ten_threads_on_one_object_never_exceed_its_limit(client, config):
    semaphore = Semaphore(client, config(2))
    inside, tokens, may_leave = set(), set(), threading.Semaphore(0)

    def work(number):
        with semaphore:
            inside.add(number)
            tokens.add(semaphore.fencing_token)
            crowd = len(inside)
            assert may_leave.acquire(timeout=TIMEOUT_S)
            inside.remove(number)
        return crowd

    threads = [in_thread(work, number) for number in range(10)]
    wait_until("2 in, 8 out", lambda: (len(inside), semaphore.status().waiter_count) == (2, 8))
    may_leave.release(10)
    assert max(thread.result(TIMEOUT_S) for thread in threads) == 2
    assert len(tokens) == 10
    assert is_idle(semaphore)


async def test_tasks_on_one_object_have_their_own_leases_and_losses(client, config):
    semaphore = Semaphore(client, config(2, strict_mode=False))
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
        assert await semaphore.await_lock_lost(TIMEOUT_S)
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
            in_thread(try_then_release).result(TIMEOUT_S)
        assert semaphore.refresh()


async def test_connections_are_shared_by_pool_and_close_with_it(form, own_server, config):
    admin = redis.Redis(HOST, own_server.port)
    pool = form.redis.ConnectionPool(host=HOST, port=own_server.port, client_name="shop")

    def connections():
        gc.collect()
        return [entry for entry in admin.client_list() if entry["name"] == "shop"]

    for _ in range(5):
        async with form.holding(Semaphore(form.redis.Redis(connection_pool=pool), config())):
            pass
    assert len(connections()) == 3
    del pool
    await until("closed connections", lambda: not connections())


def test_close_ends_the_connections_once_no_lease_needs_them(own_server, config):
    admin = redis.Redis(HOST, own_server.port)
    semaphore = Semaphore(own_server.url, config())
    with semaphore.hold() as lease:
        semaphore.close()
        assert semaphore.refresh()
    wait_until("closed connections", lambda: len(admin.client_list()) == 1)
    with semaphore:
        assert semaphore.fencing_token > lease.token


def holders_of(semaphore):
    return {holder.identifier for holder in semaphore.status().holders}


async def test_a_nested_block_has_its_own_lease(form, client, config):
    semaphore = Semaphore(client, config(2))
    async with form.holding(semaphore):
        outer = semaphore.identifier
        async with form.holding(semaphore):
            assert holders_of(semaphore) == {outer, semaphore.identifier} != {outer}
        assert holders_of(semaphore) == {outer} == {semaphore.identifier}


def test_a_nested_block_that_would_wait_for_itself_raises_and_the_outer_one_holds(client, name):
    mutex = Mutex(client, name, acquire_timeout=TIMEOUT_S)

    async def nest():
        async with mutex:
            with pytest.raises(AlreadyAcquiredError, match="wait for itself"):
                async with mutex:
                    pytest.fail("the block ran")
            assert holders_of(mutex) == {mutex.identifier}

    asyncio.run(nest())
    with mutex:
        with pytest.raises(AlreadyAcquiredError, match="wait for itself"), mutex:
            pytest.fail("the block ran")
        assert holders_of(mutex) == {mutex.identifier}


@pytest.mark.parametrize("explicit", [False, True], ids=["semaphore", "hold"])
def test_an_exit_on_another_thread_ends_its_own_entrys_lease(client, config, explicit):
    semaphore = Semaphore(client, config(4, slot=True))
    block = semaphore.hold() if explicit else semaphore

    def rows():
        with block:
            yield semaphore.identifier

    def enter_a_stack(stack):
        stack.enter_context(block)
        return semaphore.identifier

    blocks = [rows(), rows(), ExitStack(), ExitStack()]
    owners = [*map(next, blocks[:2]), *map(enter_a_stack, blocks[2:])]
    left = set(owners)
    assert len(left) == 4
    for index in (0, 2, 3, 1):
        in_thread(blocks[index].close).result(TIMEOUT_S)
        left.remove(owners[index])
        assert holders_of(semaphore) == left


async def test_an_exit_in_another_task_ends_its_own_entrys_lease(client, config):
    semaphore = Semaphore(client, config(3))

    async def rows():
        async with semaphore:
            yield semaphore.identifier

    async def enter(block):
        if isinstance(block, AsyncExitStack):
            return (await block.enter_async_context(semaphore)).identifier
        return await anext(block)

    blocks = [rows(), AsyncExitStack(), rows()]
    owners = [await asyncio.create_task(enter(block)) for block in blocks]
    for index, block in enumerate(blocks):
        await asyncio.create_task(block.aclose())
        assert holders_of(semaphore) == set(owners[index + 1 :])


def test_a_generators_block_is_waited_for_since_another_thread_may_end_it(client, name):
    mutex = Mutex(client, name)

    def rows():
        with mutex:
            yield

    next(first := rows())
    closer = in_thread(
        lambda: wait_until("a waiter", lambda: mutex.status().waiters) and first.close()
    )
    with mutex:
        closer.result(TIMEOUT_S)


async def test_a_subclass_or_a_wrapper_that_passes_the_exit_on_releases(form, client, config):
    class Logged(Semaphore):
        def __exit__(self, *error):
            return super().__exit__(*error)

        async def __aexit__(self, *error):
            return await super().__aexit__(*error)

    semaphore = Logged(client, config(3))
    async with form.holding(semaphore):
        outer = semaphore.identifier
        async with form.holding(semaphore):
            hold = semaphore.hold()
            lease = hold.__enter__()
            hold.__exit__(None, None, None)
            assert not lease.is_held and semaphore.status().used_slots == 2
        assert holders_of(semaphore) == {outer}
    assert is_idle(semaphore)


async def test_any_thread_or_task_may_release_what_others_acquired(form, client, config):
    semaphore = Semaphore(client, config(3))
    for _ in range(3):
        await soon(form.start("acquire", semaphore))
    for left in (2, 1):
        assert await soon(form.start("release", semaphore))
        assert semaphore.status().used_slots == left
    assert await asyncio.to_thread(semaphore.release)
    assert is_idle(semaphore)


def test_a_holder_whose_lease_another_caller_ended_ends_the_other_one_and_no_more(client, config):
    semaphore = Semaphore(client, config(2))
    semaphore.acquire()
    in_thread(semaphore.acquire).result(TIMEOUT_S)
    in_thread(semaphore.release).result(TIMEOUT_S)
    assert semaphore.release() and is_idle(semaphore)
    other = in_thread(semaphore.acquire).result(TIMEOUT_S)
    with pytest.raises(NotAcquiredError):
        semaphore.release()
    assert other.lease.release()


def test_another_caller_does_not_guess_among_slots(client, config):
    semaphore = Semaphore(client, config(2, slot=True))
    results = [in_thread(semaphore.acquire).result(TIMEOUT_S) for _ in range(2)]
    with pytest.raises(NotAcquiredError, match="several others do"):
        semaphore.release()
    assert [result.lease.release() for result in results] == [True, True]


def test_jobs_on_one_thread_in_contexts_of_their_own_do_not_renew_each_other(client, config):
    semaphore = Semaphore(client, config(2))
    results = [contextvars.Context().run(semaphore.acquire, False) for _ in range(3)]
    assert list(map(bool, results)) == [True, True, False]
    assert [contextvars.Context().run(semaphore.release) for _ in range(2)] == [True, True]


@pytest.mark.parametrize("explicit", [False, True], ids=["semaphore", "hold"])
@pytest.mark.parametrize("holder", ["thread", "task"])
def test_a_lease_that_nothing_can_release_ends_with_its_thread_or_task(
    client, name, holder, explicit
):
    observer, may_end = Mutex(client, name), threading.Event()

    def source():
        mutex = Mutex(client, name, lock_timeout=600)
        return mutex.hold() if explicit else mutex

    def work():
        source().acquire()
        has_acquired.set()
        may_end.wait(TIMEOUT_S)

    async def work_as_task():
        await source().aacquire()
        has_acquired.set()
        await asyncio.to_thread(may_end.wait, TIMEOUT_S)

    has_acquired = threading.Event()
    thread = threading.Thread(
        target=work if holder == "thread" else lambda: asyncio.run(work_as_task())
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        thread.start()
        assert has_acquired.wait(TIMEOUT_S)
        gc.collect()
        assert observer.status().used_slots == 1
        may_end.set()
        thread.join()
        gc.collect()
    wait_until_idle(observer)
    assert [each.category for each in caught if name in str(each.message)] == [ResourceWarning]


@pytest.mark.parametrize("kind", ["url", "redis-py"])
def test_a_semaphore_that_is_sent_to_a_worker_works_there_and_carries_no_lease(
    server, client, name, kind
):
    mutex = Mutex(server.url if kind == "url" else client, name)
    rate = RateLimiter(client, f"{name}-rate", 5, 600)
    with mutex, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for duplicate in (
            pickle.loads(pickle.dumps(mutex)),
            copy.copy(mutex),
            copy.deepcopy(mutex),
        ):
            assert not duplicate.is_acquired
        refusal = pool.submit(methodcaller("acquire", False), mutex).result(TIMEOUT_S)
        assert (refusal.success, refusal.used_slots) == (False, 1)
        assert pool.submit(methodcaller("status"), rate).result(TIMEOUT_S).limit == 5
        with pytest.raises(TypeError, match="belongs to its process"):
            pickle.dumps(mutex.lease)


def test_an_unpickled_login_is_not_lent_to_the_bare_url(own_server):
    redis.Redis(HOST, own_server.port).config_set("requirepass", "secret")
    client = redis.Redis(HOST, own_server.port, password="secret", client_name="shop")
    assert pickle.loads(pickle.dumps(Mutex(client, "report"))).status().used_slots == 0
    with pytest.raises(CommandDeniedError):
        Mutex(f"{own_server.url}/0?client_name=shop", "report").status()
