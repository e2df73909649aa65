"""Semaphores, mutexes and rate limiters on the redis-semaphore module.

Routing, waiting, the heartbeat and the rules of loss are the Rust client's, in `_native`. This
layer adds what Python needs: `waiting` for threads, tasks and greenlets, `blocks` for `with`,
`registry` for a shared object's implicit lease, and `redis_py` for that library's settings.
"""

from .config import ReacquirePolicy, SemaphoreConfig
from .errors import (
    AcquireError,
    AcquireTimeoutError,
    AlreadyAcquiredError,
    BackendError,
    CommandDeniedError,
    LockLostError,
    MixedModeError,
    NotAcquiredError,
    PermanentBackendError,
    RedisConnectionError,
    RedisSemaphoreError,
    ReleaseError,
    TransientBackendError,
)
from .hold import Hold
from .lease import Lease, Share
from .log import set_logger
from .metrics import PrometheusMetrics, set_metrics
from .mutex import Mutex
from .rate import RateLimiter
from .registry import LockLostCallback
from .results import AcquireResult, GroupStatus, Holder, LockState, SemaphoreStatus, Waiter
from .semaphore import Semaphore

__all__ = [
    "AcquireError",
    "AcquireResult",
    "AcquireTimeoutError",
    "AlreadyAcquiredError",
    "BackendError",
    "CommandDeniedError",
    "GroupStatus",
    "Hold",
    "Holder",
    "Lease",
    "LockLostCallback",
    "LockLostError",
    "LockState",
    "MixedModeError",
    "Mutex",
    "NotAcquiredError",
    "PermanentBackendError",
    "PrometheusMetrics",
    "RateLimiter",
    "ReacquirePolicy",
    "RedisConnectionError",
    "RedisSemaphoreError",
    "ReleaseError",
    "Semaphore",
    "SemaphoreConfig",
    "SemaphoreStatus",
    "Share",
    "TransientBackendError",
    "Waiter",
    "set_logger",
    "set_metrics",
]
