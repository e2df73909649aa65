"""Against py-redis-semaphore itself: the same names, keys and behaviour, and one shared limit."""

import dataclasses
import enum
import inspect

import pytest
import redis_semaphore as theirs
import redis_semaphore_native as ours
from prometheus_client import CollectorRegistry
from support import in_thread
from testbed import TIMEOUT_S, wait_until

LEFT_OUT_NAMES = {
    *("AcquireMode", "TimeSource", "RedisConfig", "SentinelConfig", "RedisConnectionFactory"),
    "logger",
}
LEFT_OUT_OPTIONS = {
    *("acquire_mode", "blpop_timeout", "time_source", "use_server_time"),
    *("retry_interval", "retry_interval_max", "retry_backoff_multiplier", "retry_jitter"),
}
KEPT_NAMES = sorted(set(theirs.__all__) - LEFT_OUT_NAMES)


def kept(kind):
    classes = (getattr(theirs, name) for name in KEPT_NAMES)
    return [item.__name__ for item in classes if inspect.isclass(item) and issubclass(item, kind)]


def defaults_of(function):
    parameters = inspect.signature(function).parameters
    return {name: parameter.default for name, parameter in parameters.items()}


def test_the_names_are_exported():
    assert set(KEPT_NAMES) <= set(ours.__all__) <= set(vars(ours))


@pytest.mark.parametrize("name", kept(Exception))
def test_errors_have_the_same_ancestors(name):
    mine, other = ([base.__name__ for base in getattr(of, name).__mro__] for of in (ours, theirs))
    assert mine == other


@pytest.mark.parametrize("name", kept(enum.Enum))
def test_enums_have_the_same_members(name):
    mine, other = ({item.name: item.value for item in getattr(of, name)} for of in (ours, theirs))
    assert mine == other


@pytest.mark.parametrize(
    "name",
    ["Semaphore", "Mutex", "SemaphoreConfig", "AcquireResult", "SemaphoreStatus", "BackendError"],
)
def test_constructors_take_the_same_options_with_the_same_defaults(name):
    expected = defaults_of(getattr(theirs, name))
    expected = {option: expected[option] for option in expected.keys() - LEFT_OUT_OPTIONS}
    if "strict_mode" in expected:
        # Unset, it raises at the end of a block and nowhere else.
        expected["strict_mode"] = None
    found = defaults_of(getattr(ours, name))
    assert {option: found[option] for option in expected} == expected
    assert not found.keys() & LEFT_OUT_OPTIONS


def test_a_semaphore_has_the_same_methods_and_properties():
    for name, member in inspect.getmembers(theirs.Semaphore):
        if name.startswith("_") or name == "queue_key":
            continue
        mine = getattr(ours.Semaphore, name)
        assert type(mine) is type(member), name
        if inspect.isfunction(member):
            assert defaults_of(member).items() <= defaults_of(mine).items(), name
            assert inspect.iscoroutinefunction(mine) == inspect.iscoroutinefunction(member), name


@pytest.mark.parametrize("options", [{}, {"namespace": ""}, {"cluster_hash_tags": True}], ids=str)
def test_the_same_config_means_the_same_keys(client, options):
    def keys(library):
        semaphore = library.Semaphore(client, library.SemaphoreConfig("a:b", 2, **options))
        mutex = library.Mutex(client, "a:b", **options)
        return [(item.owners_key, item.fencing_key) for item in (semaphore, mutex)]

    assert keys(ours) == keys(theirs)


def test_the_metrics_have_the_same_names_labels_and_buckets():
    def samples(library):
        metrics = library.PrometheusMetrics(registry := CollectorRegistry())
        metrics.inc_acquire("a", "b", "busy")
        metrics.inc_lock_lost("a", "b")
        metrics.inc_queue_total("a", "b")
        metrics.observe_wait_seconds("a", "b", 0.3, "success")
        metrics.set_slots_used("a", "b", 2, 5)
        metrics.set_waiting("a", "b", 3)
        return {
            (family.type, sample.name, frozenset(sample.labels.items()), sample.value)
            for family in registry.collect()
            for sample in family.samples
            if not sample.name.endswith("_created")
        }

    assert samples(ours) == samples(theirs)


def test_one_program_sees_the_same_from_both(client, name):
    def transcript(library):
        config = library.SemaphoreConfig(name, 1, acquire_timeout=1, refresh_interval=0.05)
        mine, rival = library.Semaphore(client, config), library.Semaphore(client, config)
        seen = []

        def note(step):
            try:
                outcome = step()
            except library.RedisSemaphoreError as error:
                # Ours are finer, so this is the nearest class that both have.
                names = (each.__name__ for each in type(error).__mro__)
                outcome = next(name for name in names if hasattr(theirs, name))
            if dataclasses.is_dataclass(outcome):
                fields = ("success", "used_slots", "available", "limit", "is_owner")
                outcome = [getattr(outcome, field, None) for field in fields]
            seen.append((outcome, mine.is_acquired, mine.is_lost, mine.identifier is None))

        def lose():
            client.delete(mine.owners_key)
            return mine.wait_for_lock_lost(TIMEOUT_S)

        for step in (
            *(mine.release, mine.refresh, mine.status, mine.acquire, mine.acquire, mine.status),
            *(lambda: rival.acquire(blocking=False), rival.acquire, mine.refresh, mine.cleanup),
            *(mine.release, mine.acquire, lose, mine.refresh, mine.status, mine.release),
        ):
            note(step)
        return seen

    assert transcript(ours) == transcript(theirs)


def test_both_libraries_share_one_limit_and_one_line_of_tokens(client, name):
    old, new = (library.Mutex(client, name) for library in (theirs, ours))
    with old:
        first_token = old.fencing_token
        call = in_thread(new.acquire)
        wait_until("a waiter", lambda: new.status().waiters)
    granted = call.result(TIMEOUT_S)
    assert not old.acquire(blocking=False).success
    new.release()
    with old:
        assert first_token < granted.fencing_token < old.fencing_token
