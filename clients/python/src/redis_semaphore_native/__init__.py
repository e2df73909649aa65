"""Semaphores and mutexes on the redis-semaphore module, for threads and for asyncio.

`semaphore` is the public face, and `holdings` knows which caller has which lease. The rules are
in `acquisition` and `lease`, written once as coroutines. Both forms run them on the `background`
thread, through a `backend` whose connections are a `twin` of the application's client.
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
from .holdings import LockLostCallback
from .log import set_logger
from .metrics import PrometheusMetrics, set_metrics
from .mutex import Mutex
from .results import AcquireResult, Holder, LockState, SemaphoreStatus, Waiter
from .semaphore import Semaphore

__all__ = [
    "AcquireError",
    "AcquireResult",
    "AcquireTimeoutError",
    "AlreadyAcquiredError",
    "BackendError",
    "CommandDeniedError",
    "Holder",
    "LockLostCallback",
    "LockLostError",
    "LockState",
    "MixedModeError",
    "Mutex",
    "NotAcquiredError",
    "PermanentBackendError",
    "PrometheusMetrics",
    "ReacquirePolicy",
    "RedisConnectionError",
    "RedisSemaphoreError",
    "ReleaseError",
    "Semaphore",
    "SemaphoreConfig",
    "SemaphoreStatus",
    "TransientBackendError",
    "Waiter",
    "set_logger",
    "set_metrics",
]
