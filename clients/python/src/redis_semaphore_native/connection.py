"""One native client for each route and process, shared by all who use that route."""

import atexit
import sys
import time
import weakref
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _native, reporter
from .route import Route
from .waiting import SHORT_TIMEOUT

if TYPE_CHECKING:
    import redis
    import redis.asyncio

Client: TypeAlias = (
    "str | redis.Redis | redis.RedisCluster | redis.asyncio.Redis | redis.asyncio.RedisCluster"
)


class Connection:
    def __init__(self, route: Route) -> None:
        self.route = route
        self._opened: list[_native.Client] = []

    def native(self) -> _native.Client:
        """Returns the native client, opened on demand.

        Threads that race here all get the first one that was opened.
        """
        opened = self._opened
        if opened and not opened[0].is_ours:
            opened = self._opened = []
        if not opened:
            route = self.route
            hooks = (route.credentials, route.sentinel_credentials, route.address_map)
            try:
                opened.append(_native.Client(route.url, route.first_contact_timeout, *hooks))
            except _native.Failure as failure:
                raise ValueError(failure.args[2]) from None
        return opened[0]

    def close(self) -> None:
        self._opened = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _permanent, (self.route,)


_by_route: "weakref.WeakValueDictionary[Route, Connection]" = weakref.WeakValueDictionary()
# A connection lives as long as its redis-py pool, so that a semaphore which is made for one job
# finds the last one's connections open.
_by_pool: "weakref.WeakKeyDictionary[object, Connection]" = weakref.WeakKeyDictionary()
# An unpickled route has a login apart from its URL, and must not pass for the bare URL.
_by_url: dict[tuple[str, bool], Connection] = {}


def connect(client: Client) -> Connection:
    """Nothing is sent until the first call."""
    if isinstance(client, str):
        return _by_url.get((client, True)) or _permanent(Route(client))
    if "redis" not in sys.modules:
        raise TypeError(f"client must be a URL or a redis-py client, not {type(client).__name__}")
    from . import redis_py

    pool = redis_py.pool_of(client)
    return _by_pool.get(pool) or _by_pool.setdefault(pool, _shared(redis_py.route_of(pool)))


def _shared(route: Route) -> Connection:
    return _by_route.setdefault(route, Connection(route))


def _permanent(route: Route) -> Connection:
    """Returns a connection that is never collected.

    No object of the application's says for how long this route is needed.
    """
    connection = _shared(route)
    connection.native()
    _by_url[route.url, route == Route(route.url)] = connection
    return connection


@atexit.register
def _finish_releases() -> None:
    """Waits briefly at exit for the background release of cancelled waits."""
    if not reporter.is_anything_held():
        until = time.monotonic() + SHORT_TIMEOUT
        for connection in list(_by_route.values()):
            for client in connection._opened:
                if client.is_ours:
                    client.idle().wait(max(0, until - time.monotonic()))
