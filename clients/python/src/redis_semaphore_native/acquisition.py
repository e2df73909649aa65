"""One try at a lease, from the first call to a grant or to a withdrawal that leaves nothing behind.

It first asks without waiting, which finds the primary and shows that it is alive. Then it parks one
blocking call, and starts over if that is cut off. Every call names the same owner, so a repeat
never makes a second lease.
"""

import asyncio
import math
import os
import random
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from . import background, log
from .backend import Backend, GracePeriodError, pauses
from .errors import (
    AcquireError,
    AcquireTimeoutError,
    BackendError,
    RedisConnectionError,
    TransientBackendError,
)
from .lease import Grant, Lease, request_of
from .metrics import Meter
from .results import AcquireResult, fields_of, grace_of

# The server times a wait. Only if it stays silent for this much longer does the client.
TIMEOUT_SLACK = 0.5
# A nil that comes more than this before the timeout was not caused by it.
TIMER_TOLERANCE = 0.05
SHORTEST_CHECK_PERIOD = 1.0


class Acquisition:
    """For use on the background thread."""

    def __init__(self, backend: Backend, on_loss: Callable[[Lease], None]) -> None:
        self.lease: Lease | None = None
        self._backend = backend
        self._config = backend.config
        self._on_loss = on_loss
        self._owner = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(8)}"
        self._request = request_of(backend, self._owner)
        self._meter = Meter(self._config)
        self._started = time.monotonic()
        self._deadline = math.inf
        self._has_waited = False
        self._in_queue = ExitStack()
        self._may_have_missed_a_reply = False
        self._is_withdrawn = False
        self._pursuit: asyncio.Task[Grant | None] | None = None

    async def run(self, blocking: bool) -> AcquireResult:
        try:
            with self._in_queue:
                grant = await self._pursue_in_time(blocking)
        except Exception as error:
            if isinstance(error, AcquireTimeoutError):
                self._count("timeout")
            self._tidy_up()
            raise
        if self._is_withdrawn:
            return AcquireResult(False, None, None, None)
        if grant is None:
            self._tidy_up()
            return await self._refusal()
        self.lease = Lease(self._backend, self._owner, grant, self._on_loss)
        self._count("success")
        self._meter.used(grant.result.used_slots or 0)
        return grant.result

    def withdraw(self) -> asyncio.Task[None]:
        """Gives up the wait, or the lease if it has come to one."""
        self._is_withdrawn = True
        return background.spawn(self._undo())

    async def _undo(self) -> None:
        with suppress(BackendError):
            if self.lease:
                await self.lease.release()
            elif self._pursuit:
                await self._recall(self._pursuit)
                await self._backend.retrying(lambda: self._backend.call("release", self._owner))

    async def _recall(self, pursuit: asyncio.Task[Any]) -> None:
        # A release can overtake the acquire that it is meant to undo, on another connection.
        # Only the acquire's reply proves that it is no longer on its way.
        give_up_at = time.monotonic() + self._backend.patience
        backoff = pauses()
        while not pursuit.done() and time.monotonic() < give_up_at:
            with suppress(BackendError):
                await self._backend.call("release", self._owner)
            await background.ends_within(pursuit, next(backoff))
        pursuit.cancel()

    def _tidy_up(self) -> None:
        if self._may_have_missed_a_reply and not self._is_withdrawn:
            self.withdraw()

    async def _refusal(self) -> AcquireResult:
        status = fields_of(await self._backend.ask("status"))
        grace, reason = grace_of(status)
        if grace:
            log.warning(f"{self._config.name!r} was not acquired{_grace_detail(grace, reason)}")
        self._count("grace" if grace else "busy")
        self._meter.used(status["used"])
        return AcquireResult(
            False, None, None, None, status["used"], grace=grace, grace_reason=reason
        )

    def _count(self, result: str) -> None:
        self._meter.outcome(result, time.monotonic() - self._started if self._has_waited else None)

    async def _pursue_in_time(self, blocking: bool) -> Grant | None:
        timeout = self._config.acquire_timeout if blocking else None
        if timeout:
            self._deadline = self._started + timeout
        self._pursuit = background.spawn(self._pursue(blocking))
        if not await background.ends_within(self._pursuit, timeout and timeout + TIMEOUT_SLACK):
            self._may_have_missed_a_reply = True
            raise self._timeout_error(": the server is not answering")
        return self._pursuit.result()

    async def _pursue(self, blocking: bool) -> Grant | None:
        backoff = pauses()
        # A server that never answers is most likely a wrong address, so that much is not awaited.
        give_up_at = min(self._started + self._backend.patience, self._deadline)
        while not self._is_withdrawn:
            try:
                grant = await self._ask()
                if grant or not blocking or self._is_withdrawn:
                    return grant
                self._start_waiting()
                return await self._park()
            except TransientBackendError as error:
                self._may_have_missed_a_reply = True
                if blocking and not isinstance(error, RedisConnectionError):
                    self._start_waiting()
                left = (self._deadline if self._has_waited else give_up_at) - time.monotonic()
                if left <= 0 and self._has_waited:
                    raise self._timeout_error(f": {error}") from error
                if left <= 0:
                    raise
                log.warning(f"{error}; trying again")
                await asyncio.sleep(min(next(backoff), left))
        return None

    def _start_waiting(self) -> None:
        if not self._has_waited and not self._is_withdrawn:
            self._has_waited = True
            self._in_queue.enter_context(self._meter.waiting())

    async def _ask(self) -> Grant | None:
        async with self._backend.turn:
            if self._is_withdrawn:
                return None
            sent = time.monotonic()
            try:
                reply = await self._backend.call("acquire", *self._request)
            except GracePeriodError:
                return None
        return None if reply is None else self._grant_from(reply, sent)

    async def _park(self) -> Grant | None:
        sent = time.monotonic()
        left = self._deadline - sent
        if left <= 0:
            raise await self._explained_timeout()
        block_ms = 0 if left == math.inf else math.ceil(left * 1000)
        call = background.spawn(self._backend.wait(*self._request, "BLOCK", block_ms))
        watch = background.spawn(self._until_forgotten(call))
        try:
            await asyncio.wait([call, watch], return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                raise self._transient("the primary doesn't know of this wait")
        finally:
            call.cancel()
        if (reply := call.result()) is not None:
            return self._grant_from(reply, sent)
        if time.monotonic() >= self._deadline - TIMER_TOLERANCE:
            raise await self._explained_timeout()
        raise AcquireError(f"the wait for {self._config.name!r} was cancelled on the server")

    async def _until_forgotten(self, call: asyncio.Task[Any]) -> None:
        """A parked call can't tell a long queue from a dead connection or a replaced primary."""
        period = max(self._backend.patience, SHORTEST_CHECK_PERIOD)
        while not await background.ends_within(call, period * random.uniform(1, 1.5)):
            with suppress(BackendError):
                status = await self._backend.call_in_turn("status", "OWNER", self._owner)
                if fields_of(status)["position"] is None:
                    # The reply that ended the wait may be right behind.
                    await background.ends_within(call, TIMER_TOLERANCE)
                    return

    def _grant_from(self, reply: Any, sent: float) -> Grant:
        grant = Grant.from_reply(reply, self._owner, sent)
        if time.monotonic() >= grant.started + self._config.trusted_time:
            raise self._transient("the grant took longer to arrive than lock_timeout allows")
        return grant

    def _transient(self, reason: str) -> TransientBackendError:
        name = self._config.name
        message = f"acquire on {name!r} failed: {reason}"
        return TransientBackendError(message, operation="acquire", name=name)

    async def _explained_timeout(self) -> AcquireTimeoutError:
        """A wait that times out gets the same answer in a grace period as behind a holder."""
        with suppress(BackendError):
            grace, reason = grace_of(fields_of(await self._backend.call_in_turn("status")))
            if grace:
                return self._timeout_error(_grace_detail(grace, reason))
        return self._timeout_error()

    def _timeout_error(self, detail: str = "") -> AcquireTimeoutError:
        config = self._config
        return AcquireTimeoutError(
            f"{config.name!r} was not acquired within {config.acquire_timeout} s{detail}"
        )


def _grace_detail(left: float, reason: str | None) -> str:
    cause = f", after {reason}" if reason else ""
    return f": the server is in a grace period for another {left:.1f} s{cause}"
