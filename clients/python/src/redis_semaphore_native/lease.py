"""A granted lease: what it holds, its loss and its release."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn

from . import log, metrics
from ._native import Failure, Latch, PendingCall, Permit
from .checks import MAX_PERMITS, Duration, check_integer, seconds, wait_of
from .errors import LockLostError, NotAcquiredError
from .target import Named, Target
from .waiting import FOREVER, Steps, arun, run

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Slot = TypeVar("Slot", covariant=True, default=int | None)
else:
    from typing import TypeVar

    Slot = TypeVar("Slot", covariant=True)


class Part(NamedTuple):
    """What an acquire asks of one name."""

    target: Target
    permits: int
    slot: bool
    is_weighted: bool


class Share:
    """What a lease holds of one semaphore or rate limiter."""

    token: int
    """Greater than the token of every earlier grant for this name."""
    slots: tuple[int, ...]
    """If asked for, numbers from 0 that no other holder has: one for each permit."""
    permits: int
    """The weight, or a call's cost, as of the last resize."""

    def __init__(self, permit: Permit, index: int, part: Part, owner: str) -> None:
        self._permit, self._index, self._target, self._owner = permit, index, part.target, owner
        self.permits = part.permits

    def settle(self, actual: int) -> int:
        """Records a rate call's true cost, lower or higher. It works after the release too.

        Once begun it goes on if the caller is cancelled, and a failure is only logged.
        """
        return run(self._change("settle", actual))

    async def asettle(self, actual: int) -> int:
        return await arun(self._change("settle", actual))

    def resize(self, permits: int) -> int:
        """Returns the permits now held. More works only if they fit at once and nobody waits.

        On a rate it settles.
        """
        return run(self._change("resize", permits))

    async def aresize(self, permits: int) -> int:
        return await arun(self._change("resize", permits))

    def refund(self, permits: int) -> int:
        """Gives back this many, and returns what is left. On a rate, a negative number adds."""
        return run(self._change("refund", permits))

    async def arefund(self, permits: int) -> int:
        return await arun(self._change("refund", permits))

    def _change(self, operation: str, permits: int) -> Steps[int]:
        may_be_negative = operation == "refund" and self._target.kind == "rate"
        argument = "actual" if operation == "settle" else "permits"
        check_integer(argument, permits, -MAX_PERMITS if may_be_negative else 0, MAX_PERMITS)
        name = self._target.name
        try:
            call: PendingCall[int] = getattr(self._permit, operation)(self._index, permits)
        except Failure:
            raise NotAcquiredError(f"the lease on {name!r} is no longer held here") from None
        self.permits = yield from self._target.finish(operation, call, self._owner)
        return self.permits


class LeaseSet(dict["Lease[Any]", None]):
    """An ordered set of leases. A lease removes itself from every such set at its release."""

    def add(self, lease: "Lease[Any]") -> None:
        lease._sets.append(weakref.ref(self))
        self[lease] = None

    def leases(self) -> list["Lease[Any]"]:
        """Returns the open leases, oldest first.

        It drops the closed ones that a fork, or a signal during a release, has left behind.
        """
        if not self:
            return []
        for lease in list(self):
            if not lease._permit.is_open:
                self.pop(lease, None)
        return list(self)


class Lease(Generic[Slot]):
    """The permits of one grant, refreshed until their release. Any thread or task may use it.

    `token`, `slot`, `slots`, `permits`, `resize`, `refund` and `settle` are those of the first
    name, and `lease[other]` has them for each further one.
    """

    owner: str
    """The lease's id, which by default is `host:pid:random` and then the label."""

    # What a semaphore notes about the leases that it finds by their caller.
    _group: str | None = None
    _is_async: bool | None = None
    _statement: object = None
    _was_released = False

    def __init__(
        self, permit: Permit, parts: Sequence[Part], on_loss: Callable[["Lease[Any]"], None] | None
    ) -> None:
        self._permit, self._parts, self._on_loss = permit, parts, on_loss
        self._target = parts[0].target
        self._sets: list[weakref.ref[LeaseSet]] = []
        self._watchers: list[Latch] = []
        # Popping from a list is atomic, so exactly one thread gets to announce the loss.
        self._unannounced = [True]
        self._found_gone = False
        self.owner, grants = permit.grants()
        self._shares: list[Share] = []
        for index, part in enumerate(parts):
            self._shares.append(Share(permit, index, part, self.owner))
        self._read(grants)

    def _read(self, grants: list[Any]) -> None:
        for share in self._shares:
            share.token, slots, _, _, _ = grants[share._index]
            share.slots = tuple(slots)
        self._limit: int | None
        self._used: int
        self._expires_at: float | None
        _, _, self._limit, self._used, self._expires_at = grants[0]

    @property
    def identifier(self) -> str:
        """py-redis-semaphore's word for `owner`."""
        return self.owner

    @property
    def time_left(self) -> float:
        """How many seconds it surely still counts. After a revocation, the time left to stop in."""
        return self._permit.time_left

    @property
    def token(self) -> int:
        """The fencing token: greater than that of every earlier grant for this name."""
        return self._shares[0].token

    @property
    def slot(self) -> Slot:
        """With `slot=True`, the lowest of `slots`."""
        slots = self._shares[0].slots
        return slots[0] if slots else None  # type: ignore[return-value]

    @property
    def slots(self) -> tuple[int, ...]:
        return self._shares[0].slots

    @property
    def permits(self) -> int:
        return self._shares[0].permits

    @property
    def loss(self) -> str | None:
        """Why the lease is lost, if it is. It asks no server, and outlasts the release."""
        gone = "the server no longer had it at its release" if self._found_gone else None
        return self._permit.loss or gone

    @property
    def is_lost(self) -> bool:
        return self.loss is not None

    @property
    def is_held(self) -> bool:
        return self._permit.is_open and not self.is_lost

    def check(self) -> None:
        """Raises `LockLostError` if the lease is lost."""
        if loss := self.loss:
            raise LockLostError.of(self.owner, self._target.name, loss)

    def wait_lost(self, timeout: Duration | None = None) -> bool:
        """True at a loss; False at the release or the timeout."""
        return run(self._until_lost(timeout))

    async def await_lost(self, timeout: Duration | None = None) -> bool:
        return await arun(self._until_lost(timeout))

    def release(self, after: Duration = 0) -> bool:
        """Ends the lease, or leaves it to lapse `after` that long, and says whether it had lasted.

        A repeat does nothing. A failure is only logged, and is retried in the background.
        """
        return run(self._release(after=seconds("after", after, 0)))

    async def arelease(self, after: Duration = 0) -> bool:
        return await arun(self._release(after=seconds("after", after, 0)))

    def refresh(self) -> bool:
        """Refreshes now, and says whether the lease is held. It needn't be called to keep it."""
        return run(self._refresh())

    async def arefresh(self) -> bool:
        return await arun(self._refresh())

    def renew(self) -> bool:
        """Like `refresh`, with a new token. It is for an unbound lease of one semaphore."""
        return run(self._refresh(renews=True))

    async def arenew(self) -> bool:
        return await arun(self._refresh(renews=True))

    def settle(self, actual: int) -> int:
        return self._shares[0].settle(actual)

    async def asettle(self, actual: int) -> int:
        return await self._shares[0].asettle(actual)

    def resize(self, permits: int) -> int:
        return self._shares[0].resize(permits)

    async def aresize(self, permits: int) -> int:
        return await self._shares[0].aresize(permits)

    def refund(self, permits: int) -> int:
        return self._shares[0].refund(permits)

    async def arefund(self, permits: int) -> int:
        return await self._shares[0].arefund(permits)

    def share(self, limiter: Named) -> Share:
        """What it holds of one of its names. `lease[limiter]` is the same."""
        target = limiter._target()
        for share in self._shares:
            if share._target.key == target.key:
                return share
        raise KeyError(f"this lease doesn't cover {target.name!r}")

    __getitem__ = share

    def __repr__(self) -> str:
        return f"<Lease on {self._target.name!r} of {self.owner!r} with token {self.token}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a lease belongs to its process: pass its token, or the semaphore")

    def _until_lost(self, timeout: Duration | None) -> Steps[bool]:
        self._watchers.append(latch := Latch())
        try:
            if self.is_held:
                yield latch.opened(), wait_of(timeout)
            return self.is_lost
        finally:
            self._watchers.remove(latch)

    def _wake_watchers(self) -> None:
        for latch in self._watchers[:]:
            latch.open()

    def _announce_loss(self) -> None:
        if (loss := self._permit.loss) and self._unannounced:
            try:
                self._unannounced.pop()
            except IndexError:
                return
            error = LockLostError.of(self.owner, self._target.name, loss)
            log.error(f"{error} (owner {self.owner!r})")
            self._target.meter.loss()
            self._wake_watchers()
            if self._on_loss:
                self._on_loss(self)

    def _refresh(self, renews: bool = False) -> Steps[bool]:
        """Whether the lease is still held."""
        try:
            call = self._permit.renew() if renews else self._permit.refresh()
            yield from self._target.finish("renew" if renews else "refresh", call, self.owner)
            self._read(self._permit.grants()[1])
        except (LockLostError, Failure):
            self._announce_loss()
            return False
        return self.is_held

    def _leave_sets(self) -> None:
        for reference in self._sets:
            if (lease_set := reference()) is not None:
                lease_set.pop(self, None)

    def _release(self, timeout: float = FOREVER, after: float = 0) -> Steps[bool]:
        call, self._was_released = self._permit.release(after * 1000), True
        self._leave_sets()
        self._announce_loss()
        self._wake_watchers()
        if call and (yield call, timeout):
            try:
                self._target.result("release", call, self.owner)
            except LockLostError:
                self._found_gone = True
            if metrics.are_on():
                self._target.meter.released(self.permits)
        return not self.is_lost
