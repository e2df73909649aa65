"""A semaphore with a limit of 1."""

from .config import ReacquirePolicy, SemaphoreConfig
from .holdings import LockLostCallback
from .semaphore import Semaphore
from .twin import Client


class Mutex(Semaphore):
    """One holder at a time. The options are those of `SemaphoreConfig`."""

    def __init__(
        self,
        client: Client,
        name: str,
        *,
        lock_timeout: float = 30.0,
        acquire_timeout: float | None = None,
        refresh_interval: float | None = None,
        refresh_retry_interval: float | None = None,
        namespace: str = "mutex",
        strict_mode: bool = False,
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
