"""Metrics and the logger."""

import logging

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from redis_semaphore_native import (
    AcquireTimeoutError,
    PrometheusMetrics,
    Semaphore,
    SemaphoreConfig,
    set_logger,
    set_metrics,
)
from support import evict, queued, soon, until
from testbed import wait_until


@pytest.fixture(autouse=True)
def defaults_afterwards():
    yield
    set_metrics(None)
    set_logger(logging.getLogger("redis_semaphore"))


@pytest.fixture
def registry():
    registry = CollectorRegistry()
    set_metrics(PrometheusMetrics(registry, buckets=[600]))
    return registry


async def test_the_metrics_follow_what_happens(form, server, client, config, name, registry):
    def value(metric, **labels):
        labels |= {"name": name, "namespace": "semaphore"}
        return registry.get_sample_value(f"redis_semaphore_{metric}", labels)

    holder, waiter = (form.semaphore(server, config()) for _ in range(2))
    with_timeout = form.semaphore(server, config(acquire_timeout=1))
    await form.acquire(holder)
    assert (value("slots_used"), value("queue_total")) == (1, None)
    await form.acquire(with_timeout, blocking=False)
    with pytest.raises(AcquireTimeoutError):
        await form.acquire(with_timeout)
    call = form.start("acquire", waiter)
    await until("a counted waiter", lambda: value("waiting") == 1)
    await queued(holder)
    evict(client, holder)
    await form.refresh(holder)
    await soon(call)
    await form.release(waiter)

    outcomes = [value("acquire_total", result=result) for result in ("success", "busy", "timeout")]
    assert outcomes == [2, 1, 1]
    assert (value("queue_total"), value("waiting")) == (2, 0)
    assert await until("a counted loss", lambda: value("lock_lost_total")) == 1
    assert value("queue_wait_seconds_bucket", result="success", le="600.0") == 1
    assert value("queue_wait_seconds_sum", result="timeout") >= 0.9
    await until("the gauge to fall", lambda: value("slots_used") == 0)


def test_a_name_stays_one_label_value(client, registry):
    name = 'a"} 9\nforged{x="'
    Semaphore(client, SemaphoreConfig(name, 1)).status()
    families = text_string_to_metric_families(generate_latest(registry).decode())
    assert {sample.labels["name"] for family in families for sample in family.samples} == {name}


def lose_a_lease(client, config):
    with Semaphore(client, config(strict_mode=False)) as semaphore:
        evict(client, semaphore)
        assert semaphore.refresh() is False
        return semaphore.identifier


def test_set_logger_takes_over_the_messages(client, config, caplog):
    set_logger(logging.getLogger("shop"))
    owner = lose_a_lease(client, config)
    [record] = wait_until("the log", lambda: [r for r in caplog.records if owner in r.getMessage()])
    assert (record.name, record.levelname) == ("shop", "ERROR")


def test_a_broken_logger_or_collector_breaks_no_lease(client, config, caplog):
    set_logger(object())
    set_metrics(object())
    lose_a_lease(client, config)
    assert "set_logger failed" in caplog.text
    assert "set_metrics failed" in caplog.text
