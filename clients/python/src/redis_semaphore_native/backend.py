"""Sends commands for one semaphore, and turns redis-py's errors into this package's."""

import asyncio
import itertools
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import redis
from redis import exceptions
from redis.backoff import EqualJitterBackoff

from . import background, errors
from .config import SemaphoreConfig
from .twin import Client, Twin

T = TypeVar("T")

# A burst of callers shares this many connections. Refreshes and releases never queue behind it.
MAX_CONCURRENT_CALLS = 16

_NO_PRIMARY = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.RedisClusterException,
    OSError,
)
_DENIED = (exceptions.AuthenticationError, exceptions.NoPermissionError)
_PASSING = (
    exceptions.TryAgainError,
    exceptions.AskError,
    exceptions.ClusterError,
    exceptions.OutOfMemoryError,
)
# redis-py leaves the code in the text of an error that it has no class for.
_PASSING_CODES = (
    *("SEMGRACE", "UNBLOCKED", "BUSY", "NOREPLICAS", "MISCONF"),
    *("TRYAGAIN", "MOVED", "ASK", "CLUSTERDOWN", "MASTERDOWN"),
)
_ENDED_BY_OPERATOR = ("UNBLOCKED the semaphore was reset", "UNBLOCKED client unblocked")


class GracePeriodError(errors.TransientBackendError):
    """The server grants nothing yet, after a failover or a crash."""


@dataclass
class _Connections:
    twin: Twin
    turns: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(MAX_CONCURRENT_CALLS)
    )


# By loop as well as by pool. A forked child must neither use its parent's connections nor close
# them, which would take them out of the parent's selector.
_connections: dict[tuple[asyncio.AbstractEventLoop, int], _Connections] = {}


def _connections_for(client: Client) -> _Connections:
    pool = getattr(client, "connection_pool", client)
    key = (background.loop(), id(pool))
    if key not in _connections:
        _connections[key] = _Connections(Twin(client))
        weakref.finalize(pool, _close, key).atexit = False
    return _connections[key]


def _close(key: tuple[asyncio.AbstractEventLoop, int]) -> None:
    # The collector may call this anywhere, so it takes no lock.
    loop = key[0]
    if background.is_current(loop):
        loop.call_soon_threadsafe(background.spawn, _connections.pop(key).twin.close())


class Backend:
    """For use on the background thread."""

    def __init__(self, client: Client, config: SemaphoreConfig) -> None:
        self.config = config
        # The twin is closed when the client goes.
        self._client = client
        connections = _connections_for(client)
        self._twin = connections.twin
        self.turn = connections.turns
        self.patience = self._twin.socket_timeout
        """For how long a failing call is repeated."""

    async def call(self, operation: str, *arguments: str | int) -> Any:
        with self._translating(operation):
            return await self._twin.call(f"SEM.{operation.upper()}", self.config.key, *arguments)

    async def wait(self, *arguments: str | int) -> Any:
        with self._translating("acquire"):
            return await self._twin.wait("SEM.ACQUIRE", self.config.key, *arguments)

    async def call_in_turn(self, operation: str, *arguments: str | int) -> Any:
        async with self.turn:
            return await self.call(operation, *arguments)

    async def ask(self, operation: str, *arguments: str | int) -> Any:
        """Sends a command that is safe to repeat."""
        return await self.retrying(lambda: self.call_in_turn(operation, *arguments))

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        give_up_at = time.monotonic() + self.patience
        backoff = pauses()
        while True:
            try:
                return await attempt()
            except errors.TransientBackendError:
                pause = next(backoff)
                if time.monotonic() + pause >= give_up_at:
                    raise
            await asyncio.sleep(pause)

    @contextmanager
    def _translating(self, operation: str) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, exceptions.RedisClusterException, OSError) as error:
            raise _translate(error, operation, self.config.name) from error


def pauses(longest: float = 1.0) -> Iterator[float]:
    backoff = EqualJitterBackoff(cap=longest, base=0.01)
    return (backoff.compute(min(failures, 20)) for failures in itertools.count(1))


def _translate(error: Exception, operation: str, name: str) -> errors.RedisSemaphoreError:
    text = str(error)
    code = text.partition(" ")[0]
    kind: type[errors.BackendError] = errors.PermanentBackendError
    if code in ("SEMLIMIT", "SEMHELD") or text.startswith(_ENDED_BY_OPERATOR):
        return errors.AcquireError(f"can't acquire {name!r}: {text}")
    if text.startswith("unknown command"):
        # The server's text would repeat the arguments, unescaped.
        kind = errors.CommandDeniedError
        text = (
            "the server lacks the semaphore module: "
            "add `loadmodule /path/to/libredis_semaphore.so` to its redis.conf"
        )
    # A cluster client wraps what went wrong on its first connections.
    elif isinstance(error, _DENIED) or isinstance(error.__cause__, _DENIED):
        kind = errors.CommandDeniedError
    elif isinstance(error, _NO_PRIMARY):
        kind = errors.RedisConnectionError
    elif code == "SEMGRACE":
        kind = GracePeriodError
    elif isinstance(error, _PASSING) or code in _PASSING_CODES:
        kind = errors.TransientBackendError
    elif code == "SEMNOLIMIT":
        text = "it has no set limit: call set_limit first"
    elif isinstance(error, exceptions.ClusterCrossSlotError):
        text += ": set cluster_hash_tags=True"
    message = f"{operation} on {name!r} failed: {text}"
    return kind(message, operation=operation, name=name, original=error)
