"""What the server says of a semaphore, under the Rust client's names.

Durations are in seconds, and points in time are Unix times on the server's clock.
"""

from dataclasses import dataclass
from typing import Any, Literal

Reason = Literal["limit", "group_limit", "queue", "paused", "grace", "max_waiters"]


@dataclass(frozen=True)
class Status:
    limit: int | None
    """The set limit; else, while anyone holds, the limit of the latest grant."""
    limit_is_set: bool
    used: int
    available: int | None
    holders: int
    waiters: int | None
    """A replica doesn't know."""
    token: int | None
    """The last fencing token issued."""
    grace: float
    """What is left of a grace period."""
    grace_reason: str | None
    reserved: int
    """The permits that are set aside for a starving waiter."""
    paused: float
    """What is left of a pause."""


@dataclass(frozen=True)
class LeaseStatus:
    """A live lease. One that a Lua client took has no token and no `acquired_at`."""

    owner: str
    token: int | None
    permits: int
    acquired_at: float | None
    expires_at: float | None
    """`None` for a lease that never lapses."""
    slot: int | None
    slots: list[int]
    revoked: bool
    group: str | None


@dataclass(frozen=True)
class WaiterStatus:
    owner: str
    permits: int
    priority: int
    waited: float
    client_id: int | None
    limit: int | None
    group: str | None
    blocked_by: str | None
    """The name that holds it up, which may be another of its call's."""
    reason: Reason | None


@dataclass(frozen=True)
class Details:
    status: Status
    leases: list[LeaseStatus]
    """Soonest expiry first."""
    queue: list[WaiterStatus]
    """In serving order."""
    server_time: float


@dataclass(frozen=True)
class Standing:
    """Where one owner stands."""

    status: Status
    lease: LeaseStatus | None
    position: int | None
    """Its place in the queue, from 1."""


@dataclass(frozen=True)
class GroupUse:
    """One group's limit and use, with the semaphore's status."""

    status: Status
    used: int
    waiters: int | None
    limit: int | None
    paused: float


def nested(fields: dict[str, Any]) -> dict[str, Any]:
    """Turns the parts of a result into their classes."""
    kinds: dict[str, Any] = {
        "status": Status,
        "lease": LeaseStatus,
        "leases": LeaseStatus,
        "queue": WaiterStatus,
    }
    for name in kinds.keys() & fields.keys():
        kind, value = kinds[name], fields[name]
        fields[name] = (
            [kind(**each) for each in value] if isinstance(value, list) else value and kind(**value)
        )
    return fields
