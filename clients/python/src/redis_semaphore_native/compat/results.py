"""What calls return. Times are in seconds; points in time are Unix times on the server's clock."""

from dataclasses import dataclass
from enum import Enum
from math import inf
from typing import Any

from ..lease import Lease
from ..status import Details, LeaseStatus
from ..target import Target


class LockState(Enum):
    RELEASED = "released"
    ACQUIRED = "acquired"
    LOST = "lost"


@dataclass
class AcquireResult:
    """It is false after a refusal."""

    success: bool
    identifier: str | None
    fencing_token: int | None
    expires_at: float | None
    used_slots: int | None = None
    """Permits in use: with this grant, or just after this refusal."""
    slot: int | None = None
    grace: float = 0.0
    """After a refusal in a grace period, what is left of that."""
    grace_reason: str | None = None

    def __post_init__(self) -> None:
        # Not a field, so that `asdict` and `==` see plain data.
        self.lease: Lease | None = None
        """Releasing this ends this very grant, from any thread or task."""

    def __bool__(self) -> bool:
        return self.success

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "lease": None}

    @classmethod
    def of(cls, lease: Lease) -> "AcquireResult":
        result = cls(
            True, lease.identifier, lease.token, lease._expires_at, lease._used, lease.slot
        )
        result.lease = lease
        return result


@dataclass(frozen=True)
class Holder:
    """A live lease. One that a Lua client took has no token and no `acquired_at`."""

    identifier: str
    fencing_token: int | None
    permits: int
    acquired_at: float | None
    expires_at: float
    """`math.inf` for a lease that never lapses."""
    slot: int | None
    slots: tuple[int, ...] = ()
    group: str | None = None
    revoked: bool = False


@dataclass(frozen=True)
class Waiter:
    identifier: str
    permits: int
    priority: int
    waited: float
    group: str | None = None


@dataclass(frozen=True)
class GroupStatus:
    limit: int | None
    """The group's set limit, else the one that its first waiter passed."""
    used_slots: int
    waiter_count: int


@dataclass
class SemaphoreStatus:
    name: str
    limit: int
    """The set limit, else the config's, else 0."""
    used_slots: int
    available: int
    is_owner: bool
    expires_at: float | None = None
    """When the caller's own lease ends."""
    limit_is_set: bool = False
    grace: float = 0.0
    """What is left of a grace period."""
    holder_count: int = 0
    waiter_count: int = 0
    holders: tuple[Holder, ...] = ()
    """Soonest expiry first."""
    waiters: tuple[Waiter, ...] = ()
    """In serving order."""
    grace_reason: str | None = None
    """What began the grace period, in the server's words."""


def status_from(details: Details, target: Target) -> SemaphoreStatus:
    status = details.status
    limit = (status.limit if status.limit_is_set else target.limit) or 0
    waiters = (
        Waiter(each.owner, each.permits, each.priority, each.waited, each.group)
        for each in details.queue
    )
    return SemaphoreStatus(
        target.name,
        limit,
        used_slots=status.used,
        available=0 if status.grace or status.paused else max(0, limit - status.used),
        is_owner=False,
        limit_is_set=status.limit_is_set,
        grace=status.grace,
        holder_count=status.holders,
        waiter_count=status.waiters or 0,
        holders=tuple(map(holder_from, details.leases)),
        waiters=tuple(waiters),
        grace_reason=status.grace_reason,
    )


def holder_from(lease: LeaseStatus) -> Holder:
    times = (lease.acquired_at, lease.expires_at or inf)
    return Holder(
        lease.owner,
        lease.token,
        lease.permits,
        *times,
        lease.slot,
        tuple(lease.slots),
        lease.group,
        lease.revoked,
    )
