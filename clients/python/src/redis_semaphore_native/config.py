"""A semaphore's settings, and the checks of what callers pass."""

from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from enum import Enum

Duration = float | timedelta

MAX_PERMITS = 2**48
MAX_SLOTS = 64
MAX_SECONDS = 10 * 365 * 24 * 3600
SHORTEST_LEASE = 0.1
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


def check_text(option: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{option} must be a non-empty string, not {value!r}")


def check_integer(option: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"{option} must be an integer from {least} to {most}, not {value!r}")


def check_permits(permits: object, slot: bool) -> None:
    check_integer("permits", permits, 1, MAX_SLOTS if slot else MAX_PERMITS)


def check_priority(priority: object) -> None:
    check_integer("priority", priority, -(2**31), 2**31 - 1)


def seconds(option: str, value: Duration, least: float = 0.001) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    is_number = isinstance(number, int | float) and not isinstance(number, bool)
    if not is_number or not least <= number <= MAX_SECONDS:
        raise ValueError(
            f"{option} must be in seconds or a timedelta, from {least} s to 10 years, not {value!r}"
        )
    return number


def seconds_or_none(option: str, value: Duration | None, least: float = 0.001) -> float | None:
    return None if value is None else seconds(option, value, least)


def wait_of(timeout: Duration | None) -> float:
    """How long to wait for an event. What is left of a deadline may be below 0."""
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    return float("inf") if timeout is None else max(0.0, timeout)
