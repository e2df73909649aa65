"""One granted lease: its heartbeat, the rules of its loss, and its release.

Other threads only read its attributes. All else happens on the background thread.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from . import background, log, metrics
from .backend import Backend, pauses
from .errors import BackendError, LockLostError, PermanentBackendError, TransientBackendError
from .results import AcquireResult, LockState, fields_of


@dataclass(frozen=True)
class Grant:
    result: AcquireResult
    started: float
    """On the monotonic clock, and never later than the lease's true start."""

    @classmethod
    def from_reply(cls, reply: Any, owner: str, sent: float) -> "Grant":
        grant = fields_of(reply)
        expires_at = grant["expires_at"] / 1000
        result = AcquireResult(
            True, owner, grant["token"], expires_at, grant["used"], grant.get("slot")
        )
        return cls(result, sent + grant["waited"] / 1000)


class Lease:
    def __init__(
        self, backend: Backend, owner: str, grant: Grant, on_loss: Callable[["Lease"], None]
    ) -> None:
        self.owner = owner
        self.config = backend.config
        self.token = grant.result.fencing_token or 0
        self.slot = grant.result.slot
        self._backend = backend
        self._on_loss = on_loss
        self._state = LockState.ACQUIRED
        self._why_lost = "no refresh was confirmed in time"
        self._is_renewing = False
        self._is_given_up = False
        self._confirmed = grant.started
        self._loop = background.loop()
        self._set_timers()

    @property
    def state(self) -> LockState:
        # A process that wakes from a pause may ask before the timer has had its turn.
        if self._state is LockState.ACQUIRED and time.monotonic() >= self._deadline:
            return LockState.LOST
        return self._state

    @property
    def is_of_this_process(self) -> bool:
        return background.is_current(self._loop)

    def loss_error(self) -> LockLostError:
        return LockLostError(
            self.owner, f"the lease on {self.config.name!r} is lost: {self._why_lost}"
        )

    async def refresh(self) -> bool:
        """Whether the lease is still held."""
        await self._backend.retrying(self._refresh_once)
        return self.state is LockState.ACQUIRED

    async def renew(self) -> AcquireResult | None:
        """Restarts the lease with a new token. `None` if it is lost."""
        # An acquire alone would paper over an eviction, with a new lease for the same owner.
        if not await self.refresh():
            return None
        self._is_renewing = True
        try:
            sent = time.monotonic()
            reply = await self._backend.ask("acquire", *request_of(self._backend, self.owner))
        finally:
            self._is_renewing = False
        if reply is None:
            self._lose("the server no longer has it")
            return None
        if self._is_given_up:
            # The release overtook this call, which has therefore made a new lease.
            await self._free()
        grant = Grant.from_reply(reply, self.owner, sent)
        self.token = grant.result.fencing_token or 0
        self._confirm(grant.started)
        return grant.result if self.state is LockState.ACQUIRED else None

    async def release(self) -> bool:
        """Whether the lease lasted until now."""
        self._is_given_up = True
        if self.state is LockState.LOST:
            self._lose()
            # The server may still count it, but a holder that was cut off shouldn't hang here.
            await background.briefly(self._free())
            return False
        self._end(LockState.RELEASED)
        return await self._free()

    async def _free(self) -> bool:
        attempts = 0

        async def attempt() -> Any:
            nonlocal attempts
            attempts += 1
            return await self._backend.call("release", self.owner)

        # After a lost reply, 0 is what our own first attempt left behind.
        lasted = bool(await self._backend.retrying(attempt)) or (
            attempts > 1 and time.monotonic() < self._deadline
        )
        if not lasted and self._state is LockState.RELEASED:
            self._why_lost = "the server no longer had it at its release"
        if metrics.are_on():
            await background.briefly(self._report_use())
        return lasted

    async def _report_use(self) -> None:
        status = fields_of(await self._backend.call_in_turn("status"))
        metrics.Meter(self.config).used(status["used"])

    @property
    def _deadline(self) -> float:
        return self._confirmed + self.config.trusted_time

    def _set_timers(self) -> None:
        # The deadline has a timer of its own, so it fires while a refresh hangs.
        self._timers = (
            self._loop.call_at(self._deadline, self._lose),
            self._loop.call_at(self._confirmed + self.config.heartbeat_period, self._start_beat),
        )

    def _cancel_timers(self) -> None:
        for timer in self._timers:
            timer.cancel()

    def _confirm(self, sent: float) -> None:
        if self.state is LockState.ACQUIRED and sent > self._confirmed:
            self._confirmed = sent
            self._cancel_timers()
            self._set_timers()

    def _start_beat(self) -> None:
        background.spawn(self._beat(self._confirmed))

    async def _beat(self, last_confirmed: float) -> None:
        config = self.config
        backoff = pauses(config.refresh_retry_interval or min(config.heartbeat_period, 1.0))
        while self._state is LockState.ACQUIRED and self._confirmed == last_confirmed:
            # One dead connection must not use up the lease, so a slow attempt gets company.
            await background.ends_within(
                background.spawn(self._try_beat()), config.lock_timeout / 4
            )
            if self._confirmed == last_confirmed:
                await asyncio.sleep(next(backoff))

    async def _try_beat(self) -> None:
        with suppress(PermanentBackendError):
            try:
                await self._refresh_once()
            except TransientBackendError as error:
                if self._state is LockState.ACQUIRED:
                    log.warning(f"{error}; trying again")

    async def _refresh_once(self) -> None:
        if self.state is not LockState.ACQUIRED:
            return
        sent, token = time.monotonic(), self.token
        try:
            expiry = await self._backend.call(
                "refresh", self.owner, "TTL", self.config.ttl_ms, "TOKEN", token
            )
        except BackendError as error:
            if not error.is_transient:
                self._lose(str(error))
            raise
        if expiry is not None:
            self._confirm(sent)
        elif token == self.token and not self._is_renewing:
            self._lose("the server no longer has it")

    def _lose(self, reason: str | None = None) -> None:
        if self._state is LockState.ACQUIRED:
            self._why_lost = reason or self._why_lost
            self._end(LockState.LOST)
            metrics.Meter(self.config).loss()
            self._on_loss(self)
            log.error(f"{self.loss_error()} (owner {self.owner!r})")

    def _end(self, state: LockState) -> None:
        self._state = state
        self._cancel_timers()


def request_of(backend: Backend, owner: str) -> list[str | int]:
    """The arguments of `SEM.ACQUIRE`."""
    config = backend.config
    request: list[str | int] = ["OWNER", owner, "TTL", config.ttl_ms]
    if config.limit is not None:
        request += ["LIMIT", config.limit]
    if config.permits != 1:
        request += ["PERMITS", config.permits]
    if config.priority:
        request += ["PRIORITY", config.priority]
    if config.slot:
        request.append("SLOT")
    return request
