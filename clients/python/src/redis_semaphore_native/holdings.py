"""Which thread or task has which of a semaphore object's leases, and who hears of a loss.

Each caller that acquires gets a lease of its own, so sharing the object never lets more callers in
than the limit. A caller that has never acquired is a helper of one that has: it sees the lease of
the task that started it, or else the object's only lease.
"""

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

from . import log
from .lease import Lease
from .results import LockState

LockLostCallback = Callable[[str], Awaitable[None] | None]


@dataclass(eq=False)
class Claim:
    """One caller's acquire, and then its lease until the release."""

    loop: asyncio.AbstractEventLoop | None
    """The application's loop, for the async form."""
    lease: Lease | None = None
    lost: Lease | None = None
    """Outlasts the release, which a helper may make before the caller leaves its block."""
    context: contextvars.Context = field(default_factory=contextvars.Context)


# Child tasks and `asyncio.to_thread` inherit this.
_claims_in_context: contextvars.ContextVar[tuple[Claim, ...]] = contextvars.ContextVar(
    "redis_semaphore_claims", default=()
)
# An event loop keeps only weak references to its tasks.
_running_callbacks: set[asyncio.Task[None]] = set()


class Holdings:
    """Takes no lock, which a fork or a signal handler could find held: each step is atomic."""

    def __init__(self, on_lock_lost: LockLostCallback | None) -> None:
        self._on_lock_lost = on_lock_lost
        self._by_caller: weakref.WeakKeyDictionary[object, Claim] = weakref.WeakKeyDictionary()
        self._granted: set[Claim] = set()
        self._watchers: dict[Future[None], Claim | None] = {}

    def own(self) -> Claim | None:
        """The claim with which this very thread or task holds."""
        claim = self._by_caller.get(_caller())
        return claim if claim and self._holds(claim) else None

    def released_loss(self) -> Lease | None:
        """The caller's latest lease, if it was released after its loss."""
        claim = self._by_caller.get(_caller())
        return claim.lost if claim and claim.lease is None else None

    def visible(self) -> Claim | None:
        if _caller() in self._by_caller:
            return self.own()
        for claim in reversed(_claims_in_context.get()):
            if self._holds(claim):
                return claim
        claims = self.all()
        live = [claim for claim in claims if not _is_lost(claim)] or claims
        return live[0] if len(live) == 1 else None

    def is_ambiguous(self) -> bool:
        """Whether the caller has never acquired, and the object has several leases."""
        return _caller() not in self._by_caller and len(self.all()) > 1

    def all(self) -> list[Claim]:
        return [claim for claim in self._granted.copy() if self._holds(claim)]

    def open(self, loop: asyncio.AbstractEventLoop | None) -> Claim:
        claim = self._by_caller[_caller()] = Claim(loop)
        held = [earlier for earlier in _claims_in_context.get() if earlier.lease]
        _claims_in_context.set((*held, claim))
        if self._on_lock_lost:
            claim.context = contextvars.copy_context()
            # Without the other claims, each of which would keep its forerunners alive.
            claim.context.run(_claims_in_context.set, (claim,))
        return claim

    def grant(self, claim: Claim, lease: Lease) -> None:
        claim.lease = lease
        self._granted.add(claim)

    def close(self, claim: Claim) -> Lease | None:
        claim.lost = claim.lease if _is_lost(claim) else None
        lease, claim.lease = claim.lease, None
        self._granted.discard(claim)
        return lease

    def _holds(self, claim: Claim) -> bool:
        lease = claim.lease
        return claim in self._granted and lease is not None and lease.is_of_this_process

    @contextmanager
    def watching(self) -> Iterator[Future[None]]:
        """Gives a future for the loss of the caller's lease or, while it has none, of any."""
        loss: Future[None] = Future()
        loss.set_running_or_notify_cancel()
        watched = self._watchers[loss] = self.visible()
        try:
            if any(map(_is_lost, [watched] if watched else self.all())):
                self._wake(loss)
            yield loss
        finally:
            self._watchers.pop(loss, None)

    def _wake(self, loss: Future[None]) -> None:
        # Of two threads that race here, only one finds the entry.
        if self._watchers.pop(loss, False) is not False:
            loss.set_result(None)

    def announce_loss(self, claim: Claim, lease: Lease) -> None:
        for loss, watched in self._watchers.copy().items():
            if watched is None or watched is claim or watched.lease is None:
                self._wake(loss)
        if self._on_lock_lost:
            _start_callback(self._on_lock_lost, claim, lease.owner)


def _caller() -> object:
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:
        return threading.current_thread()


def _is_lost(claim: Claim) -> bool:
    lease = claim.lease
    return lease is not None and lease.state is LockState.LOST


def _start_callback(callback: LockLostCallback, claim: Claim, owner: str) -> None:
    """Never on the background thread, where a slow callback would hold up every heartbeat."""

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
            if inspect.isawaitable(outcome) and claim.loop:
                task = claim.loop.create_task(finish(outcome))
                _running_callbacks.add(task)
                task.add_done_callback(_running_callbacks.discard)
            elif inspect.isawaitable(outcome):
                asyncio.run(finish(outcome))

    with logging_errors():
        if claim.loop:
            claim.loop.call_soon_threadsafe(call, context=claim.context.copy())
        else:
            threading.Thread(target=claim.context.copy().run, args=[call], daemon=True).start()
