"""One native client for each route and process, shared by all who use that route."""

import functools
import sys
import weakref
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _native, rust
from .route import Route

if TYPE_CHECKING:
    import redis
    import redis.asyncio

Source: TypeAlias = (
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
                first_contact, silence = route.first_contact * 1000, rust.ms(route.socket_timeout)
                opened.append(_native.Client(route.url, first_contact, silence, *hooks))
            except _native.Failure as failure:
                raise ValueError(rust.load(failure.args[0])["message"]) from None
        return opened[0]

    def close(self) -> None:
        self._opened = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _lasting, (self.route,)


_by_route: "weakref.WeakValueDictionary[Route, Connection]" = weakref.WeakValueDictionary()
# A connection lives as long as its redis-py pool, so that a semaphore which is made for one job
# finds the last one's connections open.
_by_pool: "weakref.WeakKeyDictionary[object, Connection]" = weakref.WeakKeyDictionary()


def connect(client: Source) -> Connection:
    """Nothing is sent until the first call."""
    if isinstance(client, str):
        return _lasting(Route(client))
    if "redis" not in sys.modules:
        raise TypeError(f"client must be a URL or a redis-py client, not {type(client).__name__}")
    from . import redis_py

    pool = redis_py.pool_of(client)
    return _by_pool.get(pool) or _by_pool.setdefault(pool, connect_by(redis_py.route_of(pool)))


def connect_by(route: Route) -> Connection:
    return _by_route.setdefault(route, Connection(route))


# No object of the application's says for how long a URL is needed, so the latest few are kept.
@functools.lru_cache(maxsize=8)
def _lasting(route: Route) -> Connection:
    connection = connect_by(route)
    connection.native()
    return connection
