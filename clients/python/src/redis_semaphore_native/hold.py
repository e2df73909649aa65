"""A request for a lease: a block, a decorator, or the start of a lease that is released by hand."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from . import keeping
from ._native import Guard
from .blocks import Block, Entry
from .decorating import inside
from .lease import Lease, LeaseSet, Slot
from .request import Request
from .waiting import Steps, arun, run

Function = TypeVar("Function", bound=Callable[..., Any])


class Hold(Block, Generic[Slot]):
    """Each entry, call or `acquire` gets a lease of its own, so one object can serve many."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._unscoped = LeaseSet()
        """The leases of entries whose exit was not looked up beforehand, as by a wrapper."""

    def acquire(self) -> Lease[Slot]:
        """A lease to release by hand. Raises an `AcquireTimeoutError` after the timeout."""
        return self._run(Guard())

    async def aacquire(self) -> Lease[Slot]:
        return await self._arun(Guard())

    def __enter__(self) -> Lease[Slot]:
        return self._run(Entry.take(self, is_async=False))

    async def __aenter__(self) -> Lease[Slot]:
        return await self._arun(Entry.take(self, is_async=True))

    def __call__(self, function: Function) -> Function:
        return cast(Function, inside(self, function))

    def __getstate__(self) -> dict[str, Any]:
        """Not even a shallow copy shares a lease."""
        return {**vars(self), "_unscoped": LeaseSet()}

    def _run(self, guard: Guard) -> Lease[Slot]:
        try:
            return run(self._acquire(guard, is_async=False))
        except BaseException:
            guard.give_back()
            raise

    async def _arun(self, guard: Guard) -> Lease[Slot]:
        try:
            return await arun(self._acquire(guard, is_async=True))
        except BaseException:
            guard.give_back()
            raise

    def _acquire(self, guard: Guard, is_async: bool) -> Steps[Lease[Slot]]:
        lease = yield from self._request.run(guard, self._request.timeout)
        if isinstance(guard, Entry) and guard.is_paired:
            guard.lease = lease
        elif self._request.has_lease:
            keeping.keep(lease)
            if isinstance(guard, Entry):
                self._unscoped.add(lease)
        return lease

    def _unscoped_lease(self) -> Lease[Any] | None:
        """The latest that this thread or task entered, or else the oldest of anyone's."""
        leases, kept = self._unscoped.leases(), keeping.kept()
        own = [lease for lease in leases if lease in kept]
        return own[-1] if own else next(iter(leases), None)
