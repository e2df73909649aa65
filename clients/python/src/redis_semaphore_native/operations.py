"""What each method does, written once for the sync and the async form.

A method here runs on the caller's thread, where it finds the caller's lease. It returns the
coroutine that does the rest on the background thread.
"""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

from . import background, log
from .acquisition import Acquisition
from .backend import Backend
from .background import Work
from .config import MAX_PERMITS, ReacquirePolicy, SemaphoreConfig, check_integer
from .errors import AlreadyAcquiredError, BackendError, MixedModeError, NotAcquiredError
from .holdings import Claim, Holdings, LockLostCallback
from .lease import Lease
from .metrics import Meter
from .results import AcquireResult, LockState, SemaphoreStatus, status_from
from .twin import Client

MAX_LISTED = 10_000


class Operations:
    def __init__(
        self, client: Client, config: SemaphoreConfig, on_lock_lost: LockLostCallback | None
    ) -> None:
        if not isinstance(client, Client):
            raise TypeError(
                f"client must be a Redis or RedisCluster from redis or redis.asyncio, "
                f"not {type(client).__name__}; for Sentinel, pass sentinel.master_for(...)"
            )
        if not isinstance(config, SemaphoreConfig):
            raise TypeError("config must be a redis_semaphore_native.SemaphoreConfig")
        if on_lock_lost is not None and not callable(on_lock_lost):
            raise TypeError(f"on_lock_lost must be callable, not {on_lock_lost!r}")
        self.config = config
        self.holdings = Holdings(on_lock_lost)
        self._client = client

    def backend(self) -> Backend:
        # A checked copy: later changes to the config don't reach a lease that is under way.
        return Backend(self._client, replace(self.config))

    def visible_lease(self) -> Lease | None:
        claim = self.holdings.visible()
        return claim.lease if claim else None

    def release(self, is_async: bool) -> Work[bool]:
        claim = self.holdings.visible()
        if claim:
            check_mode(claim, is_async)
            if lease := self.holdings.close(claim):
                return lease.release()
        message = f"this thread or task doesn't hold {self.config.name!r}"
        if self.holdings.is_ambiguous():
            message += ", and several others do: release from the one that acquired"
        raise NotAcquiredError(message)

    def leave(self, is_async: bool, body_failed: bool) -> Work[None]:
        """Ends a `with` block. What went wrong here never hides the block's own exception."""
        lease = self.visible_lease()
        already_released = lease is None and not self.holdings.is_ambiguous()
        release = None if already_released else self.release(is_async)
        lost = self.holdings.released_loss()

        async def leave() -> None:
            if release and body_failed:
                await background.briefly(_logging_failure(release))
            elif not body_failed:
                ended_early = lease if release and not await release else lost
                if ended_early and ended_early.config.strict_mode:
                    raise ended_early.loss_error()

        return leave()

    def refresh(self) -> Work[bool]:
        lease = self.visible_lease()

        async def refresh() -> bool:
            if lease is None:
                return False
            is_held = await lease.refresh()
            if lease.state is LockState.LOST and lease.config.strict_mode:
                raise lease.loss_error()
            return is_held

        return refresh()

    def status(self, count: int) -> Work[SemaphoreStatus]:
        check_integer("count", count, 1, MAX_LISTED)
        lease = self.visible_lease()
        owner = ("OWNER", lease.owner) if lease else ()

        async def status() -> SemaphoreStatus:
            backend = self.backend()
            reply = await backend.ask("status", *owner, "FULL", "COUNT", count)
            found = status_from(reply, backend.config)
            Meter(backend.config).used(found.used_slots)
            return found

        return status()

    async def cleanup(self) -> int:
        return int(await self._ask("cleanup"))

    async def set_limit(self, limit: int, only_if_unset: bool) -> bool:
        check_integer("limit", limit, 0, MAX_PERMITS)
        return bool(await self._ask("setlimit", limit, *(["NX"] if only_if_unset else [])))

    async def unset_limit(self) -> bool:
        return bool(await self._ask("unsetlimit"))

    async def change_limit(self, delta: int) -> int:
        check_integer("delta", delta, -MAX_PERMITS, MAX_PERMITS)
        # Sent once: after a lost reply, a repeat would add it twice.
        return int(await self.backend().call_in_turn("incrlimit", delta))

    async def _ask(self, operation: str, *arguments: str | int) -> Any:
        return await self.backend().ask(operation, *arguments)


class AcquireCall:
    """One call of `acquire`: a renewal if the caller holds, else an acquisition."""

    def __init__(self, operations: Operations, loop: asyncio.AbstractEventLoop | None) -> None:
        self._operations = operations
        self._holdings = holdings = operations.holdings
        self._acquisition: Acquisition | None = None
        self._is_abandoned = False
        held = holdings.own()
        self._earlier = held.lease if held else None
        if held and self._earlier:
            check_mode(held, is_async=loop is not None)
            config = operations.config
            is_live = self._earlier.state is LockState.ACQUIRED
            if is_live and config.reacquire_policy == ReacquirePolicy.FORBID:
                raise AlreadyAcquiredError(f"this thread or task already holds {config.name!r}")
        self._claim = held or holdings.open(loop)

    async def run(self, blocking: bool) -> AcquireResult:
        if earlier := self._earlier:
            if renewed := await earlier.renew():
                Meter(earlier.config).outcome("success", None)
                return renewed
            if earlier.config.strict_mode:
                raise earlier.loss_error()
            if self._is_abandoned:
                return AcquireResult(False, None, None, None)
            self._holdings.close(self._claim)
            await earlier.release()
        on_loss = partial(self._holdings.announce_loss, self._claim)
        self._acquisition = acquisition = Acquisition(self._operations.backend(), on_loss)
        if self._is_abandoned:
            acquisition.withdraw()
        result = await acquisition.run(blocking)
        if acquisition.lease:
            self._holdings.grant(self._claim, acquisition.lease)
        return result

    async def abandon(self) -> None:
        """For a caller that was interrupted. A lease that it held before stays its own."""
        self._is_abandoned = True
        if acquisition := self._acquisition:
            if acquisition.lease:
                self._holdings.close(self._claim)
            await background.ends_within(acquisition.withdraw(), background.CLEAN_UP_WAIT)


def check_mode(claim: Claim, is_async: bool) -> None:
    if is_async != (claim.loop is not None):
        taken, fitting = ("acquire", "release") if is_async else ("aacquire", "arelease")
        raise MixedModeError(f"this lease came from {taken}(), so end it with {fitting}()")


async def _logging_failure(release: Work[bool]) -> None:
    try:
        await release
    except BackendError as error:
        log.warning(f"{error}; the lease will lapse by itself")
