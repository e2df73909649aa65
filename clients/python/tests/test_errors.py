"""Bad settings, and servers that refuse, fail or fall silent."""

import pickle
import re

import pytest
import redis
import testbed
from redis_semaphore_native import (
    AcquireTimeoutError,
    CommandDeniedError,
    LockLostError,
    PermanentBackendError,
    RedisConnectionError,
    Semaphore,
    SemaphoreConfig,
)
from support import is_idle, queued, soon, until
from testbed import HOST


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("name", ""),
        ("name", b"bytes"),
        ("limit", 0),
        ("limit", 1.5),
        ("limit", True),
        ("permits", 0),
        ("priority", 2**31),
        ("lock_timeout", 0),
        ("lock_timeout", "30s"),
        ("lock_timeout", float("nan")),
        ("acquire_timeout", 0),
        ("acquire_timeout", float("inf")),
        ("refresh_interval", 29),
        ("refresh_retry_interval", -1),
    ],
)
def test_a_bad_setting_is_named(option, value):
    with pytest.raises(ValueError, match=f"^{option} must be"):
        SemaphoreConfig(**{"name": "jobs", "limit": 1, option: value})


def test_other_bad_arguments_are_named(client, config):
    with pytest.raises(ValueError, match="slot can't be used with permits"):
        config(2, slot=True, permits=2)
    with pytest.raises(ValueError, match="ReacquirePolicy"):
        config(reacquire_policy="count")
    with pytest.raises(TypeError, match="master_for"):
        Semaphore(redis.Sentinel([]), config())
    with pytest.raises(TypeError, match="config must be"):
        Semaphore(client, "jobs")
    with pytest.raises(TypeError, match="on_lock_lost must be callable"):
        Semaphore(client, config(), "stop")
    semaphore = Semaphore(client, config())
    for method, argument in (("set_limit", "limit"), ("status", "count")):
        with pytest.raises(ValueError, match=f"^{argument} must be"):
            getattr(semaphore, method)(-1)


def test_a_changed_config_counts_from_the_next_acquire(client, config):
    with Semaphore(client, config()) as semaphore:
        semaphore.config.name += "-renamed"
        assert semaphore.refresh()
    semaphore.config.limit = 0
    with pytest.raises(ValueError, match=r"^limit must be"):
        semaphore.acquire()


def test_an_error_can_cross_to_another_process():
    copy = pickle.loads(pickle.dumps(LockLostError("owner", "gone")))
    assert (copy.identifier, str(copy)) == ("owner", "gone")


async def test_a_server_without_the_module_says_how_to_load_it(form, config):
    with testbed.server(module=False) as bare, pytest.raises(CommandDeniedError) as raised:
        await form.acquire(form.semaphore(bare, config()))
    assert "loadmodule" in str(raised.value)


async def test_a_wrong_password_is_permanent(form, config):
    with testbed.server("requirepass right") as server, pytest.raises(CommandDeniedError) as raised:
        await form.acquire(form.semaphore(server, config(), password="wrong"))
    assert not raised.value.is_transient


async def test_a_key_of_another_type_is_permanent(form, server, client, config, name):
    client.set(f"semaphore:{name}", "taken")
    with pytest.raises(PermanentBackendError, match="WRONGTYPE") as raised:
        await form.acquire(form.semaphore(server, config()))
    error = raised.value
    assert (error.operation, error.name) == ("acquire", name)
    assert isinstance(error.original, redis.ResponseError)
    assert error.__cause__ is error.original


@pytest.mark.parametrize("method", ["acquire", "status"])
async def test_a_server_that_is_down_is_a_transient_error(form, own_server, config, method):
    with testbed.proxy(own_server.port) as proxy:
        own_server.kill()
        with pytest.raises(RedisConnectionError) as raised:
            await getattr(form, method)(form.semaphore(proxy, config(), socket_timeout=0.2))
    assert raised.value.is_transient


async def test_acquire_timeout_holds_against_a_silent_server(form, proxy, client, config):
    semaphore = form.semaphore(proxy, config(lock_timeout=600), socket_timeout=600)
    await form.status(semaphore)
    proxy.hold_replies()
    semaphore.config.acquire_timeout = 0.1
    with pytest.raises(AcquireTimeoutError, match="not answering"):
        await form.acquire(semaphore)
    observer = Semaphore(client, config())
    await until("the unheard grant", lambda: observer.status().used_slots)
    proxy.resume()
    await until("its release", lambda: is_idle(observer))


async def lose_the_reply(form, proxy, method, semaphore, has_arrived):
    await form.status(semaphore)
    proxy.hold_replies()
    call = form.start(method, semaphore)
    await until("the command to arrive", has_arrived)
    proxy.sever()
    proxy.resume()
    return await soon(call)


async def test_lost_replies_make_one_lease_and_a_clean_release(form, proxy, client, config):
    observer = Semaphore(client, config(2))
    semaphore = form.semaphore(proxy, config(2), socket_timeout=60)
    granted = await lose_the_reply(form, proxy, "acquire", semaphore, lambda: not is_idle(observer))
    assert [holder.identifier for holder in observer.status().holders] == [granted.identifier]
    assert await lose_the_reply(form, proxy, "release", semaphore, lambda: is_idle(observer))


async def test_a_change_of_the_limit_is_never_repeated(form, proxy, client, config):
    observer, semaphore = Semaphore(client, config()), form.semaphore(proxy, config())
    observer.set_limit(1)
    await form.status(semaphore)
    proxy.hold_replies()
    with pytest.raises(RedisConnectionError):
        await form.change_limit(semaphore, 1)
    proxy.resume()
    assert observer.status().limit == 2


async def test_a_wait_goes_on_after_its_connection_is_cut(form, proxy, client, config, caplog):
    waiter = form.semaphore(proxy, config())
    with Semaphore(client, config()) as holder:
        call = form.start("acquire", waiter)
        await queued(holder)
        owner = holder.status().waiters[0].identifier
        proxy.sever()
        await until("a retry", lambda: "trying again" in caplog.text)
    assert (await soon(call)).identifier == owner
    await form.release(waiter)


async def test_a_name_cannot_forge_a_log_line(form, own_server, caplog):
    semaphore = form.semaphore(own_server, SemaphoreConfig("%s\nERROR forged", 1))
    async with form.holding(semaphore):
        redis.Redis(HOST, own_server.port).flushall()
        await form.refresh(semaphore)
    [message] = [text for text in caplog.messages if "forged" in text]
    assert re.fullmatch(r"the lease on '%s\\nERROR forged' is lost: .*", message)
