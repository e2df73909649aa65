"""The semaphore: `hold` for an explicit lease, and methods that find the caller's by themselves."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast, overload

from .._native import Guard
from ..blocks import Block, Entry, running_statements
from ..checks import Duration
from ..connection import Source
from ..errors import (
    AcquireError,
    AlreadyAcquiredError,
    BusyError,
    GraceError,
    MixedModeError,
    NotAcquiredError,
)
from ..hold import Hold
from ..lease import Lease
from ..metrics import Meter
from ..request import Request, WaitOptions
from ..target import Kind, Target
from ..waiting import Steps, arun, run
from .config import ReacquirePolicy, SemaphoreConfig
from .hold import RegisteredHold
from .limiter import Limiter
from .registry import LockLostCallback
from .results import AcquireResult, LockState

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Semaphore(Limiter, Block):
    """A fair, distributed semaphore. A heartbeat keeps each lease alive until its release.

    Threads and tasks may share the object. `client` is a URL or a redis-py client.
    `on_lock_lost` gets the identifier of a lost lease, and may be a coroutine function.
    """

    _KIND: ClassVar[Kind] = "semaphore"

    def __init__(
        self, client: Source, config: SemaphoreConfig, on_lock_lost: LockLostCallback | None = None
    ) -> None:
        if not isinstance(config, SemaphoreConfig):
            raise TypeError("config must be a redis_semaphore_native.SemaphoreConfig")
        super().__init__(client, on_lock_lost)
        self._config = config
        self._checked: tuple[dict[str, Any], Request] | None = None

    @overload
    def hold(
        self, permits: int | None = None, *, slot: Literal[True], **options: "Unpack[WaitOptions]"
    ) -> Hold[int]: ...

    @overload
    def hold(
        self,
        permits: int | None = None,
        *,
        slot: bool | None = None,
        **options: "Unpack[WaitOptions]",
    ) -> Hold[int | None]: ...

    def hold(
        self,
        permits: int | None = None,
        *,
        slot: bool | None = None,
        **options: "Unpack[WaitOptions]",
    ) -> Hold[Any]:
        """For `with`, `async with` and `@`. What isn't given comes from the config."""
        return RegisteredHold(Request(self._target(), permits, slot, options), self._registry)

    @property
    def config(self) -> SemaphoreConfig:
        return self._config

    @property
    def owners_key(self) -> str:
        return f"{self.config.key}:owners"

    @property
    def fencing_key(self) -> str:
        return f"{self.config.key}:fencing"

    @property
    def lease(self) -> Lease | None:
        """The caller's latest lease, which the properties below describe."""
        return self._registry.visible()

    @property
    def identifier(self) -> str | None:
        """The lease's owner id, which starts with the host's name and the process id."""
        return lease.identifier if (lease := self._registry.visible()) else None

    @property
    def fencing_token(self) -> int | None:
        """Greater than the token of every earlier grant of this semaphore."""
        return lease.token if (lease := self._registry.visible()) else None

    @property
    def slot(self) -> int | None:
        """With `slot=True`, a number from 0 that no other holder has."""
        return lease.slot if (lease := self._registry.visible()) else None

    @property
    def state(self) -> LockState:
        if not (lease := self._registry.visible()):
            return LockState.RELEASED
        return LockState.LOST if lease.is_lost else LockState.ACQUIRED

    @property
    def is_acquired(self) -> bool:
        return self.state is LockState.ACQUIRED

    @property
    def is_lost(self) -> bool:
        """True from a loss until the release."""
        return self.state is LockState.LOST

    def acquire(self, blocking: bool = True) -> AcquireResult:
        """Waits in line, or with `blocking=False` returns a false result if it would have to.

        Raises `AcquireTimeoutError` after `acquire_timeout`. An interrupted call holds nothing.
        """
        guard = Entry.entering(self) or Guard()
        try:
            return run(self._acquire(guard, blocking, is_async=False))
        except BaseException:
            guard.give_back()
            raise

    async def aacquire(self, blocking: bool = True) -> AcquireResult:
        """Like `acquire`. A cancelled call holds nothing."""
        guard = Entry.entering(self) or Guard()
        try:
            return await arun(self._acquire(guard, blocking, is_async=True))
        except BaseException:
            guard.give_back()
            raise

    def release(self) -> bool:
        """Ends the caller's lease. False if it was already lost; `NotAcquiredError` without one."""
        return run(self._release(is_async=False))

    async def arelease(self) -> bool:
        return await arun(self._release(is_async=True))

    def refresh(self) -> bool:
        """Restarts the lease now, as the heartbeat does. False if the caller doesn't hold."""
        return run(self._refresh())

    async def arefresh(self) -> bool:
        return await arun(self._refresh())

    def wait_for_lock_lost(self, timeout: Duration | None = None) -> bool:
        """True once the lease is lost; False if `timeout` passes first."""
        return run(self._registry.until_lost(timeout))

    async def await_lock_lost(self, timeout: Duration | None = None) -> bool:
        return await arun(self._registry.until_lost(timeout))

    def __enter__(self) -> "Self":
        entry = Entry.take(self, is_async=False)
        try:
            self._admit(entry, self.acquire())
            return self
        except BaseException:
            entry.give_back()
            entry.is_entering = False
            raise

    async def __aenter__(self) -> "Self":
        entry = Entry.take(self, is_async=True)
        try:
            self._admit(entry, await self.aacquire())
            return self
        except BaseException:
            entry.give_back()
            entry.is_entering = False
            raise

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_checked": None}

    def _target(self) -> Target:
        return self._request().target

    def _request(self) -> Request:
        """What the config asks for. It is checked again whenever it has changed."""
        if (checked := self._checked) and checked[0] == vars(self._config):
            return checked[1]
        seen, config = dict(vars(self._config)), replace(self._config)
        # A checked config has only seconds.
        times = (config.lock_timeout, config.refresh_interval, config.refresh_retry_interval)
        target = Target(
            *(self._connection, config.name, self._encode(config.key)),
            *(Meter(config.name, config.namespace, config.limit), self._KIND, config.limit),
            *cast(tuple[float, float | None, float | None], times),
            raises_after_loss=config.strict_mode is not False,
            timeout=cast(float | None, config.acquire_timeout),
            permits=config.permits,
            priority=config.priority,
            slot=bool(config.slot),
        )
        request = Request(target, None, None, {})
        self._checked = seen, request
        return request

    def _admit(self, entry: Entry, result: AcquireResult | None) -> None:
        """Gives the entry its lease, or raises.

        A subclass's `acquire` may return anything, and may have called ours on any thread.
        """
        entry.is_entering = False
        if not entry.lease and (lease := getattr(result, "lease", None)):
            entry.lease = lease
        if not (entry.lease if result is None else result):
            raise AcquireError(f"{self.config.name!r} was not acquired")

    def _acquire(self, guard: Guard, blocking: bool, is_async: bool) -> Steps[AcquireResult]:
        request, registry = self._request(), self._registry
        target = request.target
        record, entry = registry.own_record(), guard if isinstance(guard, Entry) else None
        own = record.leases()
        if own and entry:
            self._refuse_to_wait_for_itself(own, target)
        elif own and (yield from self._renew(own[-1], is_async)):
            return AcquireResult.of(own[-1])

        try:
            lease = yield from request.run(
                guard, target.timeout if blocking else 0, registry.listener(is_async)
            )
        except BusyError as busy:
            if blocking:
                raise
            return AcquireResult(False, None, None, None, busy.used)
        except GraceError as grace:
            if blocking:
                raise
            used = yield from target.count_used()
            return AcquireResult(False, None, None, None, used, None, grace.left, grace.reason)
        lease._is_async = is_async
        if entry:
            entry.lease = lease
        if entry and entry.is_paired:
            lease._statement = entry.statement
        registry.add(lease, record, is_unscoped=not (entry and entry.is_paired))
        return AcquireResult.of(lease)

    def _refuse_to_wait_for_itself(self, own: list[Lease], target: Target) -> None:
        """Raises if a nested block would wait for permits that the blocks around it hold.

        A block in a suspended generator doesn't count, since another thread may end it.
        """
        running, unscoped = running_statements(), self._registry.unscoped
        around = [each for each in own if each in unscoped or each._statement in running]
        if not (around := [lease for lease in around if lease.is_held]):
            return
        self._check_policy(target)
        if sum(each.permits for each in around) + target.permits > (around[-1]._limit or 0):
            raise AlreadyAcquiredError(
                f"this thread or task already holds {target.name!r}, and would wait for itself"
            )

    def _check_policy(self, target: Target) -> None:
        if self._config.reacquire_policy == ReacquirePolicy.FORBID:
            raise AlreadyAcquiredError(f"this thread or task already holds {target.name!r}")

    def _renew(self, lease: Lease, is_async: bool) -> Steps[bool]:
        _check_mode(lease, is_async)
        if lease.is_held:
            self._check_policy(lease._target)
            if (yield from lease._refresh(renews=True)):
                lease._target.meter.outcome("success", None)
                return True
        if self._config.strict_mode:
            lease.check()
        yield from lease._release()
        return False

    def _release(self, is_async: bool) -> Steps[bool]:
        registry, name = self._registry, self.config.name
        if not (lease := registry.to_release(name)):
            raise NotAcquiredError(f"this thread or task doesn't hold {name!r}")
        if registry.is_own(lease):
            _check_mode(lease, is_async)
        return lease._release()

    def _refresh(self) -> Steps[bool]:
        if not (lease := self._registry.visible()):
            return False
        is_held = yield from lease._refresh()
        if self._config.strict_mode:
            lease.check()
        return is_held

    def _unscoped_lease(self) -> Lease | None:
        return self._registry.to_release(self.config.name, only_unscoped=True)

    def _successor(self, lease: Lease) -> Lease | None:
        if not lease._was_released:
            return None
        unscoped = self._registry.unscoped.leases()
        later = [
            each for each in unscoped if each.token > lease.token and self._registry.is_own(each)
        ]
        return later[-1] if later else None


def _check_mode(lease: Lease, is_async: bool) -> None:
    if lease._is_async not in (None, is_async):
        taken, fitting = ("acquire", "release") if is_async else ("aacquire", "arelease")
        raise MixedModeError(f"this lease came from {taken}(), so end it with {fitting}()")
