"""A semaphore's settings."""

from dataclasses import KW_ONLY, dataclass
from enum import Enum

from ..checks import (
    MAX_PERMITS,
    SHORTEST_LEASE,
    Duration,
    check_integer,
    check_permits,
    check_priority,
    check_text,
    seconds,
    seconds_or_none,
)

# The native client counts a lease as lost after this much of its TTL.
TRUSTED_SHARE = 0.9


class ReacquirePolicy(str, Enum):
    """What `acquire` does for a caller that already holds."""

    RENEW = "renew"
    """Restarts the lease with a new fencing token. One release still ends it."""
    FORBID = "forbid"
    """Raises `AlreadyAcquiredError`."""


@dataclass
class SemaphoreConfig:
    """Which semaphore to use, and on what terms. A `timedelta` is turned into seconds."""

    name: str
    limit: int | None
    """The most permits in use at once. A set limit overrides it; `None` relies on one."""
    lock_timeout: Duration = 30.0
    """How long the lease outlives its last refresh."""
    acquire_timeout: Duration | None = None
    """The longest wait; `None` is forever, and 0 tries once."""
    _: KW_ONLY
    refresh_interval: Duration | None = None
    """The heartbeat's period; by default a third of `lock_timeout`."""
    refresh_retry_interval: Duration | None = None
    """The longest pause after a failed refresh; by default a quarter of the period, at most 1."""
    namespace: str = "semaphore"
    strict_mode: bool | None = None
    """After a loss, the end of a block raises `LockLostError` unless this is `False`.

    If it is `True`, so do `acquire` and `refresh`.
    """
    cluster_hash_tags: bool = False
    """Put the key in braces, as Redis Cluster needs."""
    reacquire_policy: ReacquirePolicy = ReacquirePolicy.RENEW
    permits: int = 1
    """The lease's weight."""
    priority: int = 0
    """Higher is served first."""
    slot: bool = False
    """Also ask for the lowest numbers that no other holder has, one for each permit."""

    def __post_init__(self) -> None:
        check_text("name", self.name)
        if self.limit is not None:
            check_integer("limit", self.limit, 1, MAX_PERMITS)
        check_permits(self.permits, self.slot)
        check_priority(self.priority)
        self.lock_timeout = seconds("lock_timeout", self.lock_timeout, SHORTEST_LEASE)
        self.acquire_timeout = seconds_or_none("acquire_timeout", self.acquire_timeout, 0)
        self.refresh_interval = seconds_or_none("refresh_interval", self.refresh_interval)
        self.refresh_retry_interval = seconds_or_none(
            "refresh_retry_interval", self.refresh_retry_interval
        )
        if (self.refresh_interval or 0) >= self.lock_timeout * TRUSTED_SHARE:
            raise ValueError(
                f"refresh_interval must be below {TRUSTED_SHARE:.0%} of lock_timeout, "
                "or the lease is lost before its first refresh"
            )
        self.reacquire_policy = ReacquirePolicy(self.reacquire_policy)

    @property
    def key(self) -> str:
        """The semaphore's name on the server."""
        return key_of(self.namespace, self.name, self.cluster_hash_tags)


def key_of(namespace: str, name: str, has_braces: bool) -> str:
    return f"{{{namespace}:{name}}}" if has_braces else f"{namespace}:{name}"
