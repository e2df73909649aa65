"""Optional metrics, under py-redis-semaphore's names."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

from . import log

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

DEFAULT_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)


class MetricsCollector(Protocol):
    def inc_acquire(self, name: str, namespace: str, result: str) -> None: ...
    def inc_lock_lost(self, name: str, namespace: str) -> None: ...
    def inc_queue_total(self, name: str, namespace: str) -> None: ...
    def set_slots_used(self, name: str, namespace: str, used: int, limit: int) -> None: ...
    def set_waiting(self, name: str, namespace: str, waiting: int) -> None: ...
    def observe_wait_seconds(
        self, name: str, namespace: str, wait_seconds: float, result: str
    ) -> None: ...


class PrometheusMetrics:
    """Registers the metrics in `registry`, or else in prometheus_client's default one."""

    def __init__(
        self, registry: "CollectorRegistry | None" = None, buckets: Sequence[float] | None = None
    ) -> None:
        try:
            import prometheus_client as prometheus
        except ImportError as error:
            raise ImportError("PrometheusMetrics needs: pip install prometheus-client") from error
        if registry is None:
            registry = prometheus.REGISTRY
        labels = ("name", "namespace")
        self._used = prometheus.Gauge(
            "redis_semaphore_slots_used", "Permits in use, as last seen", labels, registry=registry
        )
        self._waiting = prometheus.Gauge(
            "redis_semaphore_waiting", "This process's waiting callers", labels, registry=registry
        )
        self._acquires = prometheus.Counter(
            "redis_semaphore_acquire", "Acquires by outcome", (*labels, "result"), registry=registry
        )
        self._queued = prometheus.Counter(
            "redis_semaphore_queue", "Acquires that had to wait", labels, registry=registry
        )
        self._losses = prometheus.Counter(
            "redis_semaphore_lock_lost", "Leases lost while held", labels, registry=registry
        )
        self._waits = prometheus.Histogram(
            "redis_semaphore_queue_wait_seconds",
            "How long waits lasted",
            (*labels, "result"),
            registry=registry,
            buckets=buckets or DEFAULT_BUCKETS,
        )

    def inc_acquire(self, name: str, namespace: str, result: str) -> None:
        self._acquires.labels(name, namespace, result).inc()

    def inc_lock_lost(self, name: str, namespace: str) -> None:
        self._losses.labels(name, namespace).inc()

    def inc_queue_total(self, name: str, namespace: str) -> None:
        self._queued.labels(name, namespace).inc()

    def set_slots_used(self, name: str, namespace: str, used: int, limit: int) -> None:
        self._used.labels(name, namespace).set(used)

    def set_waiting(self, name: str, namespace: str, waiting: int) -> None:
        self._waiting.labels(name, namespace).set(waiting)

    def observe_wait_seconds(
        self, name: str, namespace: str, wait_seconds: float, result: str
    ) -> None:
        self._waits.labels(name, namespace, result).observe(wait_seconds)


_collector: MetricsCollector | None = None
_waiting_here: dict[tuple[str, str], set[object]] = {}
os.register_at_fork(after_in_child=_waiting_here.clear)


def set_metrics(metrics: MetricsCollector | None) -> None:
    """Reports every semaphore of this process to `metrics`; `None` turns that off."""
    global _collector
    _collector = metrics


def are_on() -> bool:
    return _collector is not None


_last_used: dict[tuple[str, str], int] = {}


class Meter:
    """Reports one semaphore's events."""

    def __init__(self, name: str, namespace: str, limit: int | None) -> None:
        self._labels = (name, namespace)
        self._limit = limit or 0

    def outcome(self, result: str, waited: float | None) -> None:
        _report(lambda to: to.inc_acquire(*self._labels, result))
        if waited is not None:
            _report(lambda to: to.observe_wait_seconds(*self._labels, waited, result))

    def released(self, permits: int) -> None:
        self.used(max(0, _last_used.get(self._labels, 0) - permits))

    def used(self, permits: int) -> None:
        if are_on():
            _last_used[self._labels] = permits
        _report(lambda to: to.set_slots_used(*self._labels, permits, self._limit))

    def loss(self) -> None:
        _report(lambda to: to.inc_lock_lost(*self._labels))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        _report(lambda to: to.inc_queue_total(*self._labels))
        waiters, waiter = _waiting_here.setdefault(self._labels, set()), object()
        try:
            waiters.add(waiter)
            _report(lambda to: to.set_waiting(*self._labels, len(waiters)))
            yield
        finally:
            waiters.discard(waiter)
            _report(lambda to: to.set_waiting(*self._labels, len(waiters)))


def _report(event: Callable[[MetricsCollector], None]) -> None:
    if (collector := _collector) is not None:
        try:
            event(collector)
        except Exception as error:
            # Raising here would leave the caller with a lease that it knows nothing of.
            log.error(f"the collector given to set_metrics failed: {error!r}")
