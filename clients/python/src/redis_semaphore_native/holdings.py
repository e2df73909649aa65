"""Which lease a method of a shared object means when it is given none, and who hears of a loss.

It takes no lock, which a fork or a signal handler could find held: each step is atomic.
"""

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import callers, log
from ._native import Latch
from .callers import Caller
from .config import Duration, wait_of
from .errors import NotAcquiredError
from .lease import Home, Lease
from .waiting import Steps

LockLostCallback = Callable[[str], Awaitable[None] | None]

# An event loop keeps only weak references to its tasks.
_running_callbacks: set[asyncio.Task[None]] = set()


class Account(Home):
    """One caller's leases from `acquire` and `with semaphore`."""

    def __init__(self) -> None:
        self.explicit = Home()
        """Those from `hold`, which only their own holder ends."""
        self.owed = 0
        """How many of them a stranger has ended, who may have meant another's."""


class Holdings:
    def __init__(self, on_lock_lost: LockLostCallback | None) -> None:
        self.on_lock_lost = on_lock_lost
        self.loose = Home()
        """The leases that no block is going to end."""
        self._all = Home()
        self._accounts: weakref.WeakKeyDictionary[Caller, Account] = weakref.WeakKeyDictionary()
        self._watchers: dict[Latch, Lease | None] = {}

    def account(self) -> Account:
        caller = callers.lineage()[0]
        if (account := self._accounts.get(caller)) is None:
            account = self._accounts[caller] = Account()
        return account

    def is_own(self, lease: Lease[Any]) -> bool:
        return lease in self._accounts.get(callers.lineage()[0], ())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no lease."""
        return Holdings, (self.on_lock_lost,)

    def add(self, lease: Lease[Any], account: Account, is_loose: bool) -> None:
        account.add(lease)
        self._all.add(lease)
        if is_loose:
            self.loose.add(lease)
            callers.keep(lease)

    def _nearest(
        self, pick: Callable[[Account], list[Lease]]
    ) -> tuple[Account | None, list[Lease]]:
        """This caller's account or, if it has none, the leases of one that started it."""
        me, *ancestors = callers.lineage()
        if (account := self._accounts.get(me)) is not None:
            return account, pick(account)
        accounts = (self._accounts.get(ancestor) for ancestor in ancestors)
        return None, next(filter(None, (pick(each) for each in accounts if each is not None)), [])

    def visible(self) -> Lease | None:
        account, leases = self._nearest(lambda of: of.leases() + of.explicit.leases())
        if leases or account is not None:
            return max(leases, key=lambda lease: lease.token, default=None)
        leases = self._all.leases()
        live = [lease for lease in leases if not lease.is_lost] or leases
        return live[0] if len(live) == 1 else None

    def to_release(self, name: str, only_loose: bool = False) -> Lease | None:
        def pick(account: Account) -> list[Lease]:
            return [each for each in account.leases() if each in self.loose or not only_loose]

        account, leases = self._nearest(pick)
        if leases:
            return leases[-1]
        if account is not None:
            if not account.owed:
                return None
            account.owed -= 1
        loose = self.loose.leases()
        leases = loose if loose or only_loose else self._all.leases()
        if len(leases) <= 1:
            return leases[0] if leases else None
        if not loose or not all(_are_alike(lease, loose[0]) for lease in loose):
            raise NotAcquiredError(
                f"this thread or task doesn't hold {name!r}, and several others do: "
                "release the `lease` of the acquire's result"
            )
        return self._take_any(loose)

    def _take_any(self, alike: list[Lease]) -> Lease | None:
        """The count stays right whichever ends, if a lost one goes first."""
        for lease in sorted(alike, key=lambda lease: not lease.is_lost):
            # Of two threads that race here, only one finds the entry.
            if self.loose.pop(lease, False) is None:
                for home in (reference() for reference in lease._homes):
                    if isinstance(home, Account):
                        home.owed += 1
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


def _are_alike(one: Lease, other: Lease) -> bool:
    def terms(lease: Lease) -> object:
        held = [(each._target.terms.key, each.permits, each.slots) for each in lease._shares]
        return held, lease._group

    return terms(one) == terms(other)


def _start_callback(
    callback: LockLostCallback,
    owner: str,
    context: contextvars.Context,
    loop: asyncio.AbstractEventLoop | None,
) -> None:
    """Never on the reporter's thread, where a slow callback would hold up the others."""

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
