"""Several limits in one wait, groups, resizing, several slots and rates."""

import pytest
from redis_semaphore_native import (
    AcquireTimeoutError,
    GroupStatus,
    LockLostError,
    Mutex,
    NotAcquiredError,
    RateLimiter,
    Semaphore,
    SemaphoreConfig,
)
from support import queued, server_time, soon, wait_for_server_time, wait_until_idle


@pytest.fixture
def rate(client, name):
    return RateLimiter(client, f"{name}-rate", limit=100, window=600)


def used(*limiters):
    return [limiter.status().used_slots for limiter in limiters]


async def test_a_wait_takes_all_its_names_or_none(form, client, config, name, rate):
    gpus, licence = Semaphore(client, config(4)), Mutex(client, name)
    disks = Semaphore(client, SemaphoreConfig(f"{name}-disks", 8, slot=True))
    request = gpus.hold(2, slot=True, also={licence: 1, disks: 3, rate: 30})
    with licence:
        call = form.start("acquire", request)
        await queued(licence)
        assert used(gpus, disks, rate) == [0, 0, 0]
    lease = await soon(call)
    assert used(gpus, licence, disks, rate) == [2, 1, 3, 30]
    assert (lease.slot, lease.slots, lease[disks].slots) == (0, (0, 1), (0, 1, 2))
    [holder] = disks.status().holders
    assert (holder.fencing_token, holder.slots) == (lease[disks].token, (0, 1, 2))
    assert await form.release(lease)
    assert used(gpus, licence, disks, rate) == [0, 0, 0, 30]


def test_a_list_takes_each_names_own_permits_and_a_timeout_names_them_all(client, config, name):
    first, second = Mutex(client, name), Semaphore(client, config(3, permits=2))
    with first.hold(also=[second]) as lease:
        assert lease[second].permits == 2
        with pytest.raises(KeyError, match="other"):
            lease[Mutex(client, "other")]
        with pytest.raises(AcquireTimeoutError, match=f"'{name}' and '{name}'"):
            second.hold(1, also=[first], timeout=0).acquire()


def test_the_names_of_one_wait_need_one_client(server, client, name):
    with pytest.raises(ValueError, match="same client or URL"):
        Mutex(client, name).hold(also=[Mutex(server.url + "/1", "other")])


def test_the_loss_of_any_name_is_the_leases(client, config, name):
    first, second = Mutex(client, name), Semaphore(client, config())
    with pytest.raises(LockLostError), first.hold(also=[second]):
        client.execute_command("SEM.RESET", second.config.key)
    wait_until_idle(first)


async def test_a_group_has_its_own_limit_and_status(form, client, config):
    semaphore = Semaphore(client, config(5))
    acme = semaphore.hold(group="acme", group_limit=1)
    async with form.holding(acme):
        call = form.start("acquire", acme)
        await queued(semaphore)
        assert await form.group_status(semaphore, "acme") == GroupStatus(1, 1, 1)
        async with form.holding(semaphore.hold(group="other", timeout=0)):
            status = semaphore.status()
        assert {holder.group for holder in status.holders} == {"acme", "other"}
        assert status.waiters[0].group == "acme"
        assert await form.set_limit(semaphore, 2, group="acme")
        assert await form.release(await soon(call))
    assert [await form.unset_limit(semaphore, group="acme") for _ in range(2)] == [True, False]


async def test_a_lease_shrinks_at_will_and_grows_if_it_fits(form, client, config):
    semaphore = Semaphore(client, config(5))
    async with form.holding(semaphore.hold(3)) as lease:
        sizes = [await form.resize(lease, permits) for permits in (5, 6)]
        assert [*sizes, await form.refund(lease, 3), lease.permits] == [5, 5, 2, 2]
        assert used(semaphore) == [2]
        with pytest.raises(ValueError, match="at least 1 permit"):
            await form.resize(lease, 0)
        with pytest.raises(ValueError, match=r"^permits must be"):
            await form.refund(lease, -1)
    with pytest.raises(NotAcquiredError):
        await form.resize(lease, 1)


def test_resizing_a_lost_lease_raises(client, config):
    semaphore = Semaphore(client, config(5, strict_mode=False))
    with semaphore.hold(3) as lease:
        client.delete(semaphore.owners_key)
        with pytest.raises(LockLostError):
            lease.resize(2)


async def test_a_rate_keeps_a_calls_cost_until_it_is_refunded(form, rate):
    call = await form.acquire(rate, 70)
    with pytest.raises(AcquireTimeoutError):
        await form.acquire(rate, 40, timeout=0)
    assert await form.refund(call, 10) == call.permits == 60
    async with form.holding(rate.hold(40, timeout=0)) as lease:
        pass
    assert used(rate) == [100]
    assert await form.refund(lease, 99) == 0
    assert used(rate) == [60]


def test_a_call_that_outlasts_its_window_is_neither_refreshed_nor_lost(client, name):
    rate = RateLimiter(client, name, limit=1, window=0.05)

    @rate.hold()
    def slow_call():
        wait_for_server_time(client, server_time(client) + 0.1)
        return used(rate)

    assert slow_call() == [0]


def test_bad_rates_are_named(client, rate):
    for option, arguments in {"limit": (0, 1), "window": (1, 0)}.items():
        with pytest.raises(ValueError, match=f"^{option} must be"):
            RateLimiter(client, "calls", *arguments)
    with pytest.raises(ValueError, match=r"^cost must be"):
        rate.acquire(-1)
    with pytest.raises(ValueError, match="needs a release"):
        rate.acquire(also=[Mutex(client, "report")])
