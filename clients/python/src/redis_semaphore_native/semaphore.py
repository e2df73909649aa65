"""The public face: every operation in a sync and an async form."""

import asyncio
import concurrent.futures
from contextlib import suppress
from types import TracebackType
from typing import TypeVar

from .background import afinish, arun, ends_within, finish, run, submit
from .config import SemaphoreConfig
from .errors import RedisSemaphoreError
from .holdings import LockLostCallback
from .operations import AcquireCall, Operations
from .results import AcquireResult, LockState, SemaphoreStatus
from .twin import Client

Self = TypeVar("Self", bound="Semaphore")


class Semaphore:
    """A fair, distributed semaphore. A heartbeat keeps each lease alive until its release.

    Threads and tasks may share the object: each one that acquires has a lease of its own.
    `on_lock_lost` gets the identifier of a lost lease, and may be a coroutine function.
    """

    def __init__(
        self, client: Client, config: SemaphoreConfig, on_lock_lost: LockLostCallback | None = None
    ) -> None:
        self._operations = Operations(client, config, on_lock_lost)

    @property
    def config(self) -> SemaphoreConfig:
        return self._operations.config

    @property
    def owners_key(self) -> str:
        return f"{self.config.key}:owners"

    @property
    def fencing_key(self) -> str:
        return f"{self.config.key}:fencing"

    @property
    def identifier(self) -> str | None:
        """The lease's owner id, which starts with the host's name and the process id."""
        lease = self._operations.visible_lease()
        return lease.owner if lease else None

    @property
    def fencing_token(self) -> int | None:
        """Greater than the token of every earlier grant of this semaphore."""
        lease = self._operations.visible_lease()
        return lease.token if lease else None

    @property
    def slot(self) -> int | None:
        """With `slot=True`, a number from 0 that no other holder has."""
        lease = self._operations.visible_lease()
        return lease.slot if lease else None

    @property
    def state(self) -> LockState:
        lease = self._operations.visible_lease()
        return lease.state if lease else LockState.RELEASED

    @property
    def is_acquired(self) -> bool:
        return self.state is LockState.ACQUIRED

    @property
    def is_lost(self) -> bool:
        """True from a loss until the release."""
        return self.state is LockState.LOST

    def acquire(self, blocking: bool = True) -> AcquireResult:
        """Waits in line, or with `blocking=False` reports a refusal in the result.

        Raises `AcquireTimeoutError` after `acquire_timeout`. An interrupted call holds nothing.
        """
        call = AcquireCall(self._operations, loop=None)
        try:
            return run(call.run(blocking))
        except RedisSemaphoreError:
            raise
        except BaseException:
            run(call.abandon())
            raise

    async def aacquire(self, blocking: bool = True) -> AcquireResult:
        """Like `acquire`. A cancelled call holds nothing."""
        call = AcquireCall(self._operations, asyncio.get_running_loop())
        try:
            return await arun(call.run(blocking))
        except asyncio.CancelledError:
            await arun(call.abandon())
            raise
        except GeneratorExit:
            # The task was dropped with its loop, and can await nothing more.
            submit(call.abandon())
            raise

    def release(self) -> bool:
        """Ends the caller's lease. False if it was already lost; `NotAcquiredError` without one."""
        return bool(finish(self._operations.release(is_async=False)))

    async def arelease(self) -> bool:
        return await afinish(self._operations.release(is_async=True))

    def refresh(self) -> bool:
        """Restarts the lease now, as the heartbeat does. False if the caller doesn't hold."""
        return run(self._operations.refresh())

    async def arefresh(self) -> bool:
        return await arun(self._operations.refresh())

    def wait_for_lock_lost(self, timeout: float | None = None) -> bool:
        """True once the lease is lost; False if `timeout` passes first."""
        with self._operations.holdings.watching() as loss:
            with suppress(concurrent.futures.TimeoutError):
                loss.result(timeout)
            return loss.done()

    async def await_lock_lost(self, timeout: float | None = None) -> bool:
        with self._operations.holdings.watching() as loss:
            return loss.done() or await ends_within(asyncio.wrap_future(loss), timeout)

    def status(self, count: int = 100) -> SemaphoreStatus:
        """The semaphore across all clients, listing up to `count` holders and as many waiters."""
        return run(self._operations.status(count))

    async def astatus(self, count: int = 100) -> SemaphoreStatus:
        return await arun(self._operations.status(count))

    def cleanup(self) -> int:
        """Purges lapsed leases, which count for nothing anyway, and returns how many."""
        return run(self._operations.cleanup())

    async def acleanup(self) -> int:
        return await arun(self._operations.cleanup())

    def set_limit(self, limit: int, *, only_if_unset: bool = False) -> bool:
        """Stores a limit that overrides every caller's; 0 pauses. False if it was left as it is."""
        return run(self._operations.set_limit(limit, only_if_unset))

    async def aset_limit(self, limit: int, *, only_if_unset: bool = False) -> bool:
        return await arun(self._operations.set_limit(limit, only_if_unset))

    def change_limit(self, delta: int) -> int:
        """Adds to the set limit, and returns the new one. It is never retried."""
        return run(self._operations.change_limit(delta))

    async def achange_limit(self, delta: int) -> int:
        return await arun(self._operations.change_limit(delta))

    def unset_limit(self) -> bool:
        """Returns to the callers' own limits. False if none was set."""
        return run(self._operations.unset_limit())

    async def aunset_limit(self) -> bool:
        return await arun(self._operations.unset_limit())

    def __enter__(self: Self) -> Self:
        self.acquire()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        finish(self._operations.leave(is_async=False, body_failed=error is not None))

    async def __aenter__(self: Self) -> Self:
        await self.aacquire()
        return self

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await afinish(self._operations.leave(is_async=True, body_failed=error is not None))
