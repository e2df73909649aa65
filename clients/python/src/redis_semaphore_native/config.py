"""A semaphore's settings, and what follows from them."""

from dataclasses import KW_ONLY, dataclass
from enum import Enum

MAX_PERMITS = 2**48
MAX_SECONDS = 10 * 365 * 24 * 3600
# The rest of a lease covers the drift between two clocks and the time it takes to signal a loss.
TRUSTED_SHARE = 0.9


class ReacquirePolicy(str, Enum):
    """What `acquire` does for a caller that already holds."""

    RENEW = "renew"
    """Restarts the lease with a new fencing token. One release still ends it."""
    FORBID = "forbid"
    """Raises `AlreadyAcquiredError`."""


@dataclass
class SemaphoreConfig:
    """Which semaphore to use, and on what terms. Times are in seconds."""

    name: str
    limit: int | None
    """The most permits in use at once. A set limit overrides it; `None` relies on one."""
    lock_timeout: float = 30.0
    """How long the lease outlives its last refresh."""
    acquire_timeout: float | None = None
    """The longest wait; `None` is forever."""
    _: KW_ONLY
    refresh_interval: float | None = None
    """The heartbeat's period; by default a third of `lock_timeout`."""
    refresh_retry_interval: float | None = None
    """The longest pause after a failed refresh; by default the period, and at most 1."""
    namespace: str = "semaphore"
    strict_mode: bool = False
    """After a loss, raise `LockLostError` from `acquire`, `refresh` and the end of a `with`."""
    cluster_hash_tags: bool = False
    """Put the key in braces, as Redis Cluster needs."""
    reacquire_policy: ReacquirePolicy = ReacquirePolicy.RENEW
    permits: int = 1
    """The lease's weight."""
    priority: int = 0
    """Higher is served first."""
    slot: bool = False
    """Also ask for the lowest number that no other holder has."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"name must be a non-empty string, not {self.name!r}")
        if self.limit is not None:
            check_integer("limit", self.limit, 1, MAX_PERMITS)
        check_integer("permits", self.permits, 1, MAX_PERMITS)
        check_integer("priority", self.priority, -(2**31), 2**31 - 1)
        if self.slot and self.permits > 1:
            raise ValueError("slot can't be used with permits above 1")
        _check_seconds("lock_timeout", self.lock_timeout)
        for option in ("acquire_timeout", "refresh_interval", "refresh_retry_interval"):
            if (seconds := getattr(self, option)) is not None:
                _check_seconds(option, seconds)
        if self.heartbeat_period >= self.trusted_time:
            raise ValueError(
                f"refresh_interval must be below {TRUSTED_SHARE:.0%} of lock_timeout, "
                "or the lease is lost before its first refresh"
            )
        self.reacquire_policy = ReacquirePolicy(self.reacquire_policy)

    @property
    def key(self) -> str:
        """The semaphore's name on the server."""
        key = f"{self.namespace}:{self.name}"
        return f"{{{key}}}" if self.cluster_hash_tags else key

    @property
    def ttl_ms(self) -> int:
        return round(self.lock_timeout * 1000)

    @property
    def trusted_time(self) -> float:
        """How long after a call was sent the holder may rely on its lease."""
        return self.ttl_ms / 1000 * TRUSTED_SHARE

    @property
    def heartbeat_period(self) -> float:
        return self.refresh_interval or self.lock_timeout / 3


def check_integer(option: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"{option} must be an integer from {least} to {most}, not {value!r}")


def _check_seconds(option: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0.001 <= value <= MAX_SECONDS:
        raise ValueError(f"{option} must be in seconds, from 0.001 to 10 years, not {value!r}")
