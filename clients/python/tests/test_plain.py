"""`Client`, and what it gives: the API that every language has."""

import asyncio
import gc
import time

import pytest
import redis
import testbed
from freezegun import freeze_time
from redis_semaphore_native import (
    AcquireError,
    AcquireTimeoutError,
    BusyError,
    Client,
    GraceError,
    LockLostError,
    RedisConnectionError,
    StillHeldError,
    UnavailableError,
)
from support import in_thread, output_of, soon, until
from testbed import TIMEOUT_S, wait_until


@pytest.fixture
def limits(server):
    with Client(server.url) as limits:
        yield limits


@pytest.fixture
def tokens(limits, name):
    return limits.rate_limiter(f"{name}:tokens", limit=1000, window=600)


def test_a_name_is_used_as_given(client, name):
    name = f"{{{name}}}:calls"
    with Client(client).semaphore(name, limit=2, ttl=600) as lease:
        assert client.execute_command("SEM.CHECK", name, lease.owner, lease.token) == 1


async def test_each_option_reaches_the_server(form, limits, name):
    gpus = limits.semaphore(name, limit=3, ttl=600)
    lease = await form.acquire(gpus, 2, slot=True, owner="ann", group="acme", persist=True)
    senior = in_thread(lambda: gpus.acquire(2, label="old", seniority=60, bind=True))
    await until("it waits", lambda: gpus.status().waiters == 1)
    details = await form.details(gpus)
    [holder], [waiter] = details.leases, details.queue
    assert (holder.owner, holder.group, holder.expires_at) == ("ann", "acme", None)
    assert lease.slots == (0, 1)
    assert waiter.owner.endswith(":old")
    assert (await form.standing(gpus, waiter.owner)).position == 1
    assert (await form.status(gpus.group("acme"))).used == 2
    assert list(await form.list(limits, name)) == [name]
    with pytest.raises(AcquireError, match="SEMHELD"):
        await form.acquire(gpus, new_owner="ann")
    assert await form.release(lease)
    assert senior.result(TIMEOUT_S).release()


def test_groups_share_by_their_weights(limits, name):
    calls = limits.semaphore(name)
    calls.set_limit(0)
    turns = [calls.hold(group="large", group_weight=3), calls.hold(group="small")] * 8
    waits = [in_thread(turn.acquire) for turn in turns]
    wait_until("all wait", lambda: calls.status().waiters == len(waits))
    calls.set_limit(8)
    assert [calls.group(group).status().used for group in ("large", "small")] == [6, 2]
    calls.reset()


async def test_busy_says_what_is_in_the_way(form, limits, tokens, name):
    mutex = limits.mutex(name)

    async def refusal(**options):
        with pytest.raises(BusyError) as caught:
            await form.acquire(mutex, **options)
        return caught.value

    with mutex.hold(also={tokens: 1000}):
        assert await form.try_acquire(mutex) is None
        full = await refusal(timeout=0)
        assert (full.name, full.reason, full.retry_after) == (name, "limit", None)
        assert (await refusal(max_waiters=0)).reason == "max_waiters"
    spent = await refusal(timeout=0.01, also=[tokens])
    assert spent.name == tokens.name
    assert 500 < spent.retry_after <= 610
    for paused in (mutex, mutex.group("acme")):
        assert 500 < await form.pause(paused, 600) <= 600
        assert (await refusal(timeout=0, group="acme")).reason == "paused"
        await form.resume(paused)
    assert await form.release(await form.try_acquire(mutex, group="acme"))


async def test_a_grace_period_and_an_outage_are_not_busy(form):
    with testbed.server("semaphore.failover-grace 600000") as server:
        mutex = Client(server.url).mutex("job")
        mutex.acquire().release()
        server.kill()
        with pytest.raises(UnavailableError) as outage:
            await form.try_acquire(mutex)
        server.restart()
        with pytest.raises(GraceError) as grace:
            await form.try_acquire(mutex)
    assert isinstance(outage.value, RedisConnectionError)
    assert isinstance(outage.value, AcquireTimeoutError)
    assert isinstance(grace.value, AcquireTimeoutError)
    assert 500 < grace.value.left <= 600


async def test_finished_work_survives_a_silent_server(form, proxy, limits, name, caplog):
    through = Client(proxy.url)
    mutex, rate = through.mutex(name, ttl=600), through.rate_limiter(f"{name}:r", 10, 600)
    async with form.holding(mutex.hold(also=[rate])) as lease:
        proxy.hang()
        assert await form.settle(lease[rate], 7) == 7
    await until("the warnings", lambda: "release failed" in caplog.text)
    proxy.sever()
    proxy.resume()
    await until("the release is made", lambda: limits.mutex(name).status().used == 0)
    await until("the cost is counted", lambda: limits.semaphore(rate.name).status().used >= 7)


@pytest.mark.parametrize("source", ["option", "url", "redis-py"])
def test_socket_timeout_lets_a_try_bear_with_a_distant_server(proxy, name, source):
    make = {
        "option": lambda: Client(proxy.url, socket_timeout=30),
        "url": lambda: Client(f"{proxy.url}?socket_timeout=30&decode_responses=True"),
        "redis-py": lambda: Client(redis.Redis(testbed.HOST, proxy.port, socket_timeout=30)),
    }
    patient, usual = make[source]().mutex(name), Client(proxy.url).mutex(f"{name}:other")
    for mutex in (patient, usual):
        mutex.acquire().release()
    proxy.hold_replies()
    answer = in_thread(patient.try_acquire)
    with pytest.raises(UnavailableError):
        usual.try_acquire()
    proxy.resume()
    assert answer.result(TIMEOUT_S).release()


async def test_an_eviction_waits_and_a_forced_release_does_not(form, limits, name):
    mutex = limits.mutex(name)
    lease = mutex.acquire()
    evicted = in_thread(mutex.evict, lease.owner)
    assert lease.wait_lost(TIMEOUT_S)
    with pytest.raises(StillHeldError):
        await form.evict(mutex, lease.owner, timeout=0.05)
    assert not evicted.done()
    lease.release()
    assert evicted.result(TIMEOUT_S)
    with pytest.raises(LockLostError), mutex as lease:
        assert await form.force_release(mutex, lease.owner)


@pytest.mark.parametrize(("way", "number"), [("settle", 900), ("resize", 900), ("refund", -800)])
async def test_a_true_cost_above_the_estimate_is_counted(form, tokens, way, number):
    assert await getattr(form, way)(await form.acquire(tokens, 100), number) == 900
    assert await form.try_acquire(tokens, 101) is None
    assert await form.try_acquire(tokens, 100)
    assert await form.try_acquire(tokens, 0)


async def test_a_settlement_outlasts_the_release_and_a_cancellation(limits, tokens, name):
    calls = limits.semaphore(name, limit=10)

    async def stream():
        async with calls.hold(also={tokens: 100}) as lease:
            pass
        asyncio.current_task().cancel()
        await lease[tokens].asettle(10)

    ends = await soon(asyncio.gather(*(stream() for _ in range(10)), return_exceptions=True))
    assert any(isinstance(end, asyncio.CancelledError) for end in ends)
    await until("all are settled", lambda: tokens.status().used == 100)


async def test_grants_behind_a_stalled_loop_do_not_start_in_a_burst(limits, name):
    rate = limits.rate_limiter(name, limit=5, window=1)

    async def call():
        await rate.aacquire()
        return time.monotonic()

    async def stall():
        time.sleep(3.2)

    *starts, _ = await soon(asyncio.gather(*(call() for _ in range(20)), stall()))
    starts.sort()
    assert all(later - earlier > 0.5 for earlier, later in zip(starts, starts[5:], strict=False))


async def test_a_wait_times_out_under_freezegun(form, limits, name):
    mutex = limits.mutex(name)
    with mutex, freeze_time("2020-01-01", real_asyncio=True), pytest.raises(BusyError):
        await form.acquire(mutex, timeout=0.05)


def test_green_threads_of_eventlet_take_turns(server, name):
    source = """
        import eventlet
        eventlet.monkey_patch()
        import sys
        from redis_semaphore_native import Client
        mutex, inside = Client(sys.argv[1]).mutex(sys.argv[2]), []

        def work(number):
            with mutex:
                inside.append(number)
                eventlet.sleep(0.01)
                return inside.pop() == number and not inside

        print(sum(eventlet.GreenPool().imap(work, range(10))))
    """
    assert output_of(source, server.url, name) == ["10"]


async def test_memory_is_a_server_in_the_process(form, name):
    one, same, other = (Client(f"memory://{url}").mutex("job") for url in (name, name, f"{name}b"))
    async with form.holding(one) as lease:
        assert await form.try_acquire(same) is None
        assert await form.release(await form.try_acquire(other))
        waiter = form.start("acquire", same)
        await until("it waits", lambda: one.status().waiters == 1)
    assert (await soon(waiter)).token > lease.token


def test_a_function_may_give_the_password_as_text():
    with testbed.server("requirepass secret") as server:
        mutex = Client(server.url, credentials=lambda: ("default", "secret")).mutex("job")
        assert mutex.acquire().release()


def test_the_connections_of_collected_clients_close_but_for_the_latest_few(own_server):
    for number in range(30):
        Client(f"{own_server.url}?client_name=c{number}").mutex("job").acquire().release()
    admin = redis.Redis.from_url(own_server.url)
    wait_until("they close", lambda: gc.collect() >= 0 and len(admin.client_list()) <= 1 + 8 * 3)
