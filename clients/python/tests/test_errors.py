"""Bad settings, and servers that refuse, fail or fall silent."""

import pickle
import re
from datetime import timedelta

import pytest
import redis
import testbed
from redis_semaphore_native import (
    CommandDeniedError,
    LockLostError,
    PermanentBackendError,
    RedisConnectionError,
    Semaphore,
    SemaphoreConfig,
    UnavailableError,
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
        ("acquire_timeout", -1),
        ("acquire_timeout", True),
        ("lock_timeout", timedelta(milliseconds=99)),
        ("acquire_timeout", float("inf")),
        ("refresh_interval", 29),
        ("refresh_retry_interval", -1),
    ],
)
def test_a_bad_setting_is_named(option, value):
    with pytest.raises(ValueError, match=f"^{option} must be"):
        SemaphoreConfig(**{"name": "jobs", "limit": 1, option: value})


def test_other_bad_arguments_are_named(client, config):
    with pytest.raises(ValueError, match="from 1 to 64"):
        config(100, slot=True, permits=65)
    with pytest.raises(ValueError, match="redis://"):
        Semaphore("http://localhost:6379", config())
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
    assert (error.operation, error.name, error.code) == ("acquire", name, "WRONGTYPE")
    assert isinstance(error.original, redis.ResponseError)
    assert error.__cause__ is error.original


@pytest.mark.parametrize("method", ["acquire", "status"])
async def test_a_server_that_is_down_is_a_transient_error(form, own_server, config, method):
    with testbed.proxy(own_server.port) as proxy:
        own_server.kill()
        with pytest.raises(RedisConnectionError) as raised:
            await getattr(form, method)(form.semaphore(proxy, config(), socket_timeout=0.2))
    assert raised.value.is_transient


async def test_a_name_cannot_forge_a_log_line(form, own_server, caplog):
    semaphore = form.semaphore(
        own_server, SemaphoreConfig("%s\nERROR forged", 1, strict_mode=False)
    )
    async with form.holding(semaphore):
        redis.Redis(HOST, own_server.port).flushall()
        await form.refresh(semaphore)
    [message] = await until(
        "the log", lambda: [text for text in caplog.messages if "forged" in text]
    )
    assert re.fullmatch(r"the lease on '%s\\nERROR forged' is lost: .*", message)


async def test_a_timeout_holds_against_a_silent_server_and_leaves_nothing(
    form, proxy, client, config
):
    semaphore, observer = (
        form.semaphore(proxy, config(lock_timeout=600)),
        Semaphore(client, config()),
    )
    async with form.holding(semaphore):
        pass
    proxy.hold_replies()
    with pytest.raises(UnavailableError, match="no reply in time"):
        await form.acquire(semaphore.hold(timeout=0.1))
    assert observer.status().used_slots == 1
    proxy.resume()
    await until("its release", lambda: is_idle(observer))


async def test_a_retry_is_a_warning_that_names_the_lease(form, proxy, client, config, caplog):
    waiter = form.semaphore(proxy, config())
    with Semaphore(client, config()) as holder:
        call = form.start("acquire", waiter)
        await queued(holder)
        owner = holder.status().waiters[0].identifier
        proxy.sever()
        [record, *_] = await until(
            "a retry", lambda: [r for r in caplog.records if owner in r.getMessage()]
        )
    assert (record.name, record.levelname) == ("redis_semaphore", "WARNING")
    assert await form.release((await soon(call)).lease)
