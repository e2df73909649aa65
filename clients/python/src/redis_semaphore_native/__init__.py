"""Semaphores, mutexes and rate limiters on the redis-semaphore module.

Every rule is the Rust client's, in `_native`. This package adds what Python needs: `waiting` for
threads, tasks and greenlets, `blocks` for `with`, and `redis_py` for that library's settings.
`Client` is the way in, and `compat` has py-redis-semaphore's interface on top of it.
"""

from .client import Client
from .compat.config import ReacquirePolicy, SemaphoreConfig
from .compat.mutex import Mutex
from .compat.rate import RateLimiter
from .compat.registry import LockLostCallback
from .compat.results import AcquireResult, GroupStatus, Holder, LockState, SemaphoreStatus, Waiter
from .compat.semaphore import Semaphore
from .errors import (
    AcquireError,
    AcquireTimeoutError,
    AlreadyAcquiredError,
    BackendError,
    BusyError,
    CommandDeniedError,
    GraceError,
    LockLostError,
    MixedModeError,
    NotAcquiredError,
    PermanentBackendError,
    RedisConnectionError,
    RedisSemaphoreError,
    ReleaseError,
    StillHeldError,
    TransientBackendError,
    UnavailableError,
)
from .hold import Hold
from .lease import Lease, Share
from .limiter import Group
from .log import set_logger
from .metrics import PrometheusMetrics, set_metrics
from .named import NamedRateLimiter, NamedSemaphore
from .status import Details, GroupUse, LeaseStatus, Standing, Status, WaiterStatus

__all__ = [
    "AcquireError",
    "AcquireResult",
    "AcquireTimeoutError",
    "AlreadyAcquiredError",
    "BackendError",
    "BusyError",
    "Client",
    "CommandDeniedError",
    "Details",
    "GraceError",
    "Group",
    "GroupStatus",
    "GroupUse",
    "Hold",
    "Holder",
    "Lease",
    "LeaseStatus",
    "LockLostCallback",
    "LockLostError",
    "LockState",
    "MixedModeError",
    "Mutex",
    "NamedRateLimiter",
    "NamedSemaphore",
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
    "Standing",
    "Status",
    "StillHeldError",
    "TransientBackendError",
    "UnavailableError",
    "Waiter",
    "WaiterStatus",
    "set_logger",
    "set_metrics",
]
