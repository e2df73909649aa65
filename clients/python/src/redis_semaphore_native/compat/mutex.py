"""A semaphore with a limit of 1."""

from ..checks import Duration
from ..connection import Source
from .config import ReacquirePolicy, SemaphoreConfig
from .registry import LockLostCallback
from .semaphore import Semaphore


class Mutex(Semaphore):
    """One holder at a time. The options are those of `SemaphoreConfig`.

    A set limit above 1 would let others in, so an acquire then raises `AcquireError`.
    """

    _KIND = "mutex"

    def __init__(
        self,
        client: Source,
        name: str,
        *,
        lock_timeout: Duration = 30.0,
        acquire_timeout: Duration | None = None,
        refresh_interval: Duration | None = None,
        refresh_retry_interval: Duration | None = None,
        namespace: str = "mutex",
        strict_mode: bool | None = None,
        cluster_hash_tags: bool = False,
        reacquire_policy: ReacquirePolicy = ReacquirePolicy.RENEW,
        priority: int = 0,
        on_lock_lost: LockLostCallback | None = None,
    ) -> None:
        config = SemaphoreConfig(
            name,
            limit=1,
            lock_timeout=lock_timeout,
            acquire_timeout=acquire_timeout,
            refresh_interval=refresh_interval,
            refresh_retry_interval=refresh_retry_interval,
            namespace=namespace,
            strict_mode=strict_mode,
            cluster_hash_tags=cluster_hash_tags,
            reacquire_policy=reacquire_policy,
            priority=priority,
        )
        super().__init__(client, config, on_lock_lost)
