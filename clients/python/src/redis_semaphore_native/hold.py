"""A request for a lease: a block, a decorator, or the start of a lease that is released by hand."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypedDict, TypeVar, cast

from . import callers
from ._native import Guard
from .acquisition import Acquisition, QueueOptions
from .blocks import Block, Entry
from .config import (
    MAX_PERMITS,
    Duration,
    check_integer,
    check_permits,
    check_priority,
    check_text,
    seconds_or_none,
)
from .decorating import inside
from .lease import Lease, Part, Slot
from .limiter import Limiter
from .waiting import Steps, arun, run

Function = TypeVar("Function", bound=Callable[..., Any])


class WaitOptions(TypedDict, total=False):
    timeout: Duration | None
    """The longest wait: `None` is forever, and 0 tries once. By default the config's."""
    priority: int
    label: str | None
    """Ends the identifier, so that a status shows which job holds."""
    group: str | None
    """The tenant. The next turn goes to the waiting group that holds the fewest permits."""
    group_limit: int | None
    """Enter only if the group would then use at most this many permits."""
    also: Mapping[Any, int] | Iterable[Limiter]
    """Further semaphores and rate limiters to take at the same instant, or their permits."""


class Hold(Block, Generic[Slot]):
    """Each entry, call or `acquire` gets a lease of its own, so one object can serve many."""

    def __init__(
        self, limiter: Limiter, permits: int | None, slot: bool | None, options: WaitOptions
    ) -> None:
        if unknown := options.keys() - WaitOptions.__optional_keys__:
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        self._registry = limiter._registry
        self._parts = [_part(limiter, permits, slot)]
        also = options.get("also", ())
        others = also if isinstance(also, Mapping) else dict.fromkeys(also)
        self._parts += [_part(other, permits, None) for other, permits in others.items()]
        target = self._parts[0].target
        if any(part.target.connection is not target.connection for part in self._parts):
            raise ValueError("the limits of one wait must be made with the same client or URL")
        self._timeout = seconds_or_none("timeout", options.get("timeout", target.timeout), 0)
        self._queue_options = _queue_options(options, target.priority)

    def acquire(self) -> Lease[Slot]:
        """A lease to release by hand. Raises `AcquireTimeoutError` after the timeout."""
        guard = Guard()
        try:
            return run(self._acquire(guard, is_async=False))
        except BaseException:
            guard.give_back()
            raise

    async def aacquire(self) -> Lease[Slot]:
        guard = Guard()
        try:
            return await arun(self._acquire(guard, is_async=True))
        except BaseException:
            guard.give_back()
            raise

    def __enter__(self) -> Lease[Slot]:
        entry = Entry.take(self, is_async=False)
        try:
            return run(self._acquire(entry, is_async=False))
        except BaseException:
            entry.give_back()
            raise

    async def __aenter__(self) -> Lease[Slot]:
        entry = Entry.take(self, is_async=True)
        try:
            return await arun(self._acquire(entry, is_async=True))
        except BaseException:
            entry.give_back()
            raise

    def __call__(self, function: Function) -> Function:
        return cast(Function, inside(self, function))

    def _acquire(self, guard: Guard, is_async: bool) -> Steps[Lease[Slot]]:
        registry = self._registry
        record, on_loss = registry.own_record(), registry.listener(is_async)
        lease = yield from Acquisition(guard, self._parts, self._queue_options, on_loss).wait(
            self._timeout
        )
        if not isinstance(guard, Entry):
            record.explicit.add(lease)
            callers.keep(lease)
        elif guard.is_paired:
            guard.lease = lease
            record.explicit.add(lease)
        else:
            registry.add(lease, record, is_unscoped=True)
        return cast(Lease[Slot], lease)

    def _unscoped_lease(self) -> Lease[Any] | None:
        return self._registry.to_release(self._parts[0].target.name, only_unscoped=True)


def _part(limiter: Limiter, permits: int | None, slot: bool | None) -> Part:
    if not isinstance(limiter, Limiter):
        raise TypeError(f"also takes semaphores and rate limiters, not {type(limiter).__name__}")
    target = limiter._target()
    permits = target.permits if permits is None else permits
    slot = target.slot if slot is None else bool(slot)
    check_permits(permits, slot)
    return Part(target, permits, slot)


def _queue_options(options: WaitOptions, usual_priority: int) -> QueueOptions:
    group = options.get("group"), options.get("group_limit")
    queue_options = QueueOptions(
        options.get("priority", usual_priority), options.get("label"), *group
    )
    check_priority(queue_options.priority)
    for option, text in (("label", queue_options.label), ("group", queue_options.group)):
        if text is not None:
            check_text(option, text)
    if queue_options.group_limit is not None:
        check_integer("group_limit", queue_options.group_limit, 1, MAX_PERMITS)
        if queue_options.group is None:
            raise ValueError("group_limit needs a group")
    return queue_options
