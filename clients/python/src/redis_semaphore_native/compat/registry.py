"""Which lease a method of a shared object means when it is given none, and who is told of a loss.

Nothing here takes a lock, because a fork or a signal handler could find it held. Each step is
atomic instead.
"""

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from .. import keeping, log
from .._native import Latch
from ..checks import Duration, wait_of
from ..errors import NotAcquiredError
from ..lease import Lease, LeaseSet
from ..waiting import Steps
from . import callers
from .callers import Caller

LockLostCallback = Callable[[str], Awaitable[None] | None]

# An event loop keeps only weak references to its tasks.
_running_callbacks: set[asyncio.Task[None]] = set()


class CallerLeases(LeaseSet):
    """One caller's leases from `acquire` and `with semaphore`."""

    def __init__(self) -> None:
        self.explicit = LeaseSet()
        """The caller's leases from `hold`, which only their own holder ends."""
        self.ended_by_others = 0
        """How many of this caller's leases another caller's `release()` has ended.

        That caller may have meant an equal lease of someone else's, so this caller may end one such
        lease in return for each.
        """


class LeaseRegistry:
    def __init__(self, on_lock_lost: LockLostCallback | None) -> None:
        self.on_lock_lost = on_lock_lost
        self.unscoped = LeaseSet()
        """The leases that no `with` block is going to end, so that they wait for a `release()`."""
        self._all = LeaseSet()
        self._records: weakref.WeakKeyDictionary[Caller, CallerLeases] = weakref.WeakKeyDictionary()
        self._watchers: dict[Latch, Lease | None] = {}

    def own_record(self) -> CallerLeases:
        caller = callers.lineage()[0]
        if (record := self._records.get(caller)) is None:
            record = self._records[caller] = CallerLeases()
        return record

    def is_own(self, lease: Lease[Any]) -> bool:
        return lease in self._records.get(callers.lineage()[0], ())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no lease."""
        return LeaseRegistry, (self.on_lock_lost,)

    def add(self, lease: Lease[Any], record: CallerLeases, is_unscoped: bool) -> None:
        record.add(lease)
        self._all.add(lease)
        if is_unscoped:
            self.unscoped.add(lease)
            keeping.keep(lease)

    def _nearest(
        self, pick: Callable[[CallerLeases], list[Lease]]
    ) -> tuple[CallerLeases | None, list[Lease]]:
        """Returns this caller's record and its leases.

        A caller without a record gets the leases of the nearest caller that started it.
        """
        me, *ancestors = callers.lineage()
        if (record := self._records.get(me)) is not None:
            return record, pick(record)
        records = (self._records.get(ancestor) for ancestor in ancestors)
        return None, next(filter(None, (pick(each) for each in records if each is not None)), [])

    def visible(self) -> Lease | None:
        """The lease that the object's properties describe to this caller."""
        record, leases = self._nearest(lambda of: of.leases() + of.explicit.leases())
        if leases or record is not None:
            return max(leases, key=lambda lease: lease.token, default=None)
        leases = self._all.leases()
        live = list(islice((lease for lease in leases if not lease.is_lost), 2)) or leases
        return live[0] if len(live) == 1 else None

    def to_release(self, name: str, only_unscoped: bool = False) -> Lease | None:
        """The lease that `release()` means: the caller's latest, or else an unambiguous other."""

        def pick(record: CallerLeases) -> list[Lease]:
            return [each for each in record.leases() if each in self.unscoped or not only_unscoped]

        record, leases = self._nearest(pick)
        if leases:
            return leases[-1]
        if record is not None:
            if not record.ended_by_others:
                return None
            record.ended_by_others -= 1
        unscoped = self.unscoped.leases()
        leases = unscoped if unscoped or only_unscoped else self._all.leases()
        if len(leases) <= 1:
            return leases[0] if leases else None
        if not unscoped or not _are_alike(unscoped):
            raise NotAcquiredError(
                f"this thread or task doesn't hold {name!r}, and several others do: "
                "release the `lease` of the acquire's result"
            )
        return self._take_any(unscoped)

    def _take_any(self, alike: list[Lease]) -> Lease | None:
        """Picks one of several equal leases.

        The permits in use come out the same whichever ends, provided that a lost one goes first.
        """
        for lease in sorted(alike, key=lambda lease: not lease.is_lost):
            # Of two threads that race here, only one finds the entry.
            if self.unscoped.pop(lease, False) is None:
                for lease_set in (reference() for reference in lease._sets):
                    if isinstance(lease_set, CallerLeases):
                        lease_set.ended_by_others += 1
                return lease
        return None

    def until_lost(self, timeout: Duration | None) -> Steps[bool]:
        """Waits for the loss of the caller's lease or, while it has none, of any."""
        latch = Latch()
        try:
            watched = self._watchers[latch] = self.visible()
            if any(lease.is_lost for lease in ([watched] if watched else self._all.leases())):
                return True
            return (yield latch.opened(), wait_of(timeout))
        finally:
            self._watchers.pop(latch, None)

    def listener(self, is_async: bool) -> Callable[[Lease], None]:
        """What a new lease calls at its loss. It doesn't keep the other leases alive."""
        watchers, callback = self._watchers, self.on_lock_lost
        context = contextvars.copy_context() if callback else None
        loop = asyncio.get_running_loop() if callback and is_async else None

        def announce(lease: Lease) -> None:
            for latch, watched in watchers.copy().items():
                if watched is None or watched is lease or not watched._permit.is_open:
                    latch.open()
            if callback and context is not None:
                _start_callback(callback, lease.identifier, context, loop)

        return announce


def _are_alike(leases: list[Lease]) -> bool:
    def shape(lease: Lease) -> object:
        held = [(each._target.key, each.permits, each.slots) for each in lease._shares]
        return held, lease._group

    first = shape(leases[0])
    return all(shape(lease) == first for lease in leases)


def _start_callback(
    callback: LockLostCallback,
    owner: str,
    context: contextvars.Context,
    loop: asyncio.AbstractEventLoop | None,
) -> None:
    """Runs the callback on its event loop, or else on a new thread.

    On the reporter's thread, a slow callback would hold up the others.
    """

    @contextmanager
    def logging_errors() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.error(f"on_lock_lost failed for {owner!r}: {error!r}")

    async def finish(outcome: Awaitable[None]) -> None:
        with logging_errors():
            await outcome

    def call() -> None:
        with logging_errors():
            outcome = callback(owner)
            if inspect.isawaitable(outcome) and loop:
                task = loop.create_task(finish(outcome))
                _running_callbacks.add(task)
                task.add_done_callback(_running_callbacks.discard)
            elif inspect.isawaitable(outcome):
                asyncio.run(finish(outcome))

    with logging_errors():
        if loop:
            loop.call_soon_threadsafe(call, context=context)
        else:
            threading.Thread(target=context.run, args=[call], daemon=True).start()
