"""What calls return. Times are in seconds; points in time are Unix times on the server's clock."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Any

from .config import SemaphoreConfig


class LockState(Enum):
    RELEASED = "released"
    ACQUIRED = "acquired"
    LOST = "lost"


@dataclass
class AcquireResult:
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


@dataclass(frozen=True)
class Waiter:
    identifier: str
    permits: int
    priority: int
    waited: float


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


def fields_of(reply: Any) -> dict[str, Any]:
    """Reads a map, which RESP2 sends as a flat list."""
    pairs = zip(reply[::2], reply[1::2], strict=True)
    return {field.decode(): value for field, value in pairs}


def grace_of(status: dict[str, Any]) -> tuple[float, str | None]:
    """What is left of a grace period, and what began it."""
    reason = status.get("grace_reason")
    return status["grace"] / 1000, None if reason is None else _text(reason)


def status_from(reply: Any, config: SemaphoreConfig) -> SemaphoreStatus:
    status = fields_of(reply)
    limit = status["limit"] if status["limit_set"] else config.limit or 0
    own = status.get("lease")
    grace, grace_reason = grace_of(status)
    return SemaphoreStatus(
        name=config.name,
        limit=limit,
        used_slots=status["used"],
        available=0 if status["grace"] else max(0, limit - status["used"]),
        is_owner=own is not None,
        expires_at=None if own is None else _holder_from(own).expires_at,
        limit_is_set=bool(status["limit_set"]),
        grace=grace,
        grace_reason=grace_reason,
        holder_count=status["holders"],
        waiter_count=status["waiters"] or 0,
        holders=tuple(map(_holder_from, status["leases"])),
        waiters=tuple(map(_waiter_from, status["queue"])),
    )


def _holder_from(reply: Any) -> Holder:
    lease = fields_of(reply)
    return Holder(
        identifier=_text(lease["owner"]),
        fencing_token=lease["token"],
        permits=lease["permits"],
        acquired_at=None if lease["acquired_at"] is None else lease["acquired_at"] / 1000,
        expires_at=math.inf if lease["expires_at"] == -1 else lease["expires_at"] / 1000,
        slot=lease["slot"],
    )


def _waiter_from(reply: Any) -> Waiter:
    waiter = fields_of(reply)
    return Waiter(
        _text(waiter["owner"]), waiter["permits"], waiter["priority"], waiter["waited"] / 1000
    )


def _text(owner: bytes) -> str:
    # Other clients may use any bytes as an owner.
    return owner.decode(errors="backslashreplace")
