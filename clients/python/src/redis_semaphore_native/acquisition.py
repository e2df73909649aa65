"""One acquire, from its first call to a lease, a refusal or a withdrawal."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from . import metrics, reporter
from ._native import Guard, PendingCall, Permit
from .errors import AcquireError, AcquireTimeoutError, TransientBackendError
from .lease import Lease, Part
from .waiting import FOREVER, Steps

# The server enforces a wait's timeout. The client gives up by itself only if the server stays
# silent for this much longer.
TIMEOUT_SLACK = 2.0
# A refusal that comes more than this before the timeout was not caused by it.
TIMER_TOLERANCE = 0.05


class QueueOptions(NamedTuple):
    """Where in the queue a caller stands, as the native client takes it."""

    priority: int
    label: str | None = None
    group: str | None = None
    group_limit: int | None = None


class Refusal(NamedTuple):
    grace: float
    grace_reason: str | None

    def __str__(self) -> str:
        cause = f", after {self.grace_reason}" if self.grace_reason else ""
        left = f": the server is in a grace period for another {self.grace:.1f} s{cause}"
        return left if self.grace else ""


class Acquisition:
    """One acquire.

    After any exception, whoever runs it must call `guard.give_back()`, which releases anything that
    was granted.
    """

    def __init__(
        self,
        guard: Guard,
        parts: Sequence[Part],
        queue_options: QueueOptions,
        on_loss: Callable[[Lease], None],
    ) -> None:
        self._guard, self._parts, self._queue_options, self._on_loss = (
            guard,
            parts,
            queue_options,
            on_loss,
        )
        self._target = parts[0].target
        self._started = time.monotonic()

    def try_once(self) -> Steps[Lease | Refusal]:
        outcome = yield from self._ask(0)
        if isinstance(outcome, Refusal):
            self._target.meter.outcome("grace" if outcome.grace else "busy", None)
            return outcome
        return self._hold(outcome, None)

    def wait(self, timeout: float | None) -> Steps[Lease]:
        if timeout == 0:
            tried = yield from self.try_once()
            if isinstance(tried, Refusal):
                raise self._timeout_error(0, tried)
            return tried
        if not metrics.are_on():
            return self._hold((yield from self._queue(timeout)), None)
        # The metrics count only callers that really wait, and only a try beforehand can tell.
        meter = self._target.meter
        try:
            with suppress(TransientBackendError):
                if isinstance(outcome := (yield from self._ask(0, timeout)), Permit):
                    return self._hold(outcome, None)
            with meter.waiting():
                permit = yield from self._queue(timeout)
        except AcquireTimeoutError:
            meter.outcome("timeout", self._elapsed())
            raise
        return self._hold(permit, self._elapsed())

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _has_run_out(self, timeout: float | None) -> bool:
        return timeout is not None and self._elapsed() >= timeout - TIMER_TOLERANCE

    def _ask(self, block: float | None, timeout: float | None = None) -> Steps[Permit | Refusal]:
        reporter.start()
        parts = []
        for part in self._parts:
            parts.append((part.target.spec, part.permits, part.slot))
        call: PendingCall[Any] = self._target.connection.native().acquire(
            parts, self._queue_options, block
        )
        self._guard.protect(call)
        reply_timeout = FOREVER if timeout is None else timeout + TIMEOUT_SLACK - self._elapsed()
        if not (yield call, reply_timeout):
            raise self._timeout_error(timeout, ": the server is not answering")
        outcome = self._target.result("acquire", call)
        return outcome if isinstance(outcome, Permit) else Refusal(*outcome)

    def _queue(self, timeout: float | None) -> Steps[Permit]:
        left = None if timeout is None else max(0.001, timeout - self._elapsed())
        try:
            outcome = yield from self._ask(left, timeout)
        except TransientBackendError as error:
            if self._has_run_out(timeout):
                raise self._timeout_error(timeout, f": {error}") from error
            raise
        if isinstance(outcome, Permit):
            return outcome
        if self._has_run_out(timeout):
            raise self._timeout_error(timeout, outcome)
        raise AcquireError(f"the wait for {self._target.name!r} was cancelled on the server")

    def _hold(self, permit: Permit, waited: float | None) -> Lease:
        lease: Lease = Lease(permit, self._parts, self._on_loss)
        lease._group = self._queue_options.group
        reporter.watch(lease)
        if metrics.are_on():
            self._target.meter.outcome("success", waited)
            self._target.meter.used(lease._used)
        return lease

    def _timeout_error(self, timeout: float | None, detail: object) -> AcquireTimeoutError:
        names = " and ".join(repr(part.target.name) for part in self._parts)
        return AcquireTimeoutError(f"{names} was not acquired within {timeout} s{detail}")
