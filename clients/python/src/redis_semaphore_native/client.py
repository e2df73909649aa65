"""The way to one server, Sentinel service or cluster."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .checks import (
    MAX_PERMITS,
    SHORTEST_LEASE,
    Duration,
    check_integer,
    check_text,
    seconds,
    seconds_or_none,
)
from .connection import Source, connect, connect_by
from .metrics import Meter
from .named import NamedRateLimiter, NamedSemaphore
from .route import Provider
from .status import Status
from .target import Kind, Target
from .waiting import Steps, both_forms

if TYPE_CHECKING:
    from typing_extensions import Self


class Client:
    """Takes a URL or a redis-py client. Nothing connects until the first call.

    Names are used as given, so they mean the same in every language and in `redis-sem`.
    """

    def __init__(
        self,
        url_or_client: Source,
        *,
        socket_timeout: Duration | None = None,
        first_contact: Duration | None = None,
        credentials: Provider | None = None,
        sentinel_credentials: Provider | None = None,
        map_addresses: Callable[[tuple[str, int]], tuple[str, int]] | None = None,
    ) -> None:
        self._connection = connect(url_or_client)
        given: dict[str, Any] = {
            "socket_timeout": seconds_or_none("socket_timeout", socket_timeout),
            "first_contact": seconds_or_none("first_contact", first_contact, 0),
            "credentials": credentials,
            "sentinel_credentials": sentinel_credentials,
            "address_map": map_addresses,
        }
        if given := {option: value for option, value in given.items() if value is not None}:
            self._connection = connect_by(replace(self._connection.route, **given))

    def semaphore(
        self,
        name: str,
        limit: int | None = None,
        ttl: Duration | None = None,
        *,
        refresh_every: Duration | None = None,
        retry_refresh_within: Duration | None = None,
    ) -> NamedSemaphore:
        """At most `limit` permits are in use. A set limit overrides it, and `None` relies on one.

        A lease outlives a crashed holder by `ttl`, which by default is the server's.
        """
        if limit is not None:
            check_integer("limit", limit, 1, MAX_PERMITS)
        return self._leased(name, "semaphore", limit, ttl, refresh_every, retry_refresh_within)

    def mutex(
        self,
        name: str,
        ttl: Duration | None = None,
        *,
        refresh_every: Duration | None = None,
        retry_refresh_within: Duration | None = None,
    ) -> NamedSemaphore:
        """One holder at a time. It is not reentrant, and refuses a set limit above 1."""
        return self._leased(name, "mutex", 1, ttl, refresh_every, retry_refresh_within)

    def rate_limiter(self, name: str, limit: int, window: Duration) -> NamedRateLimiter:
        """Admits calls whose costs add up to at most `limit` in any `window`."""
        check_integer("limit", limit, 1, MAX_PERMITS)
        return NamedRateLimiter(
            self._target(name, limit, kind="rate", ttl=seconds("window", window))
        )

    def close(self) -> None:
        """Closes the connections, once no lease or wait needs them. A later call opens new ones."""
        self._connection.close()

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _leased(
        self,
        name: str,
        kind: Kind,
        limit: int | None,
        ttl: Duration | None,
        refresh_every: Duration | None,
        retry_refresh_within: Duration | None,
    ) -> NamedSemaphore:
        target = self._target(
            name,
            limit,
            kind=kind,
            ttl=seconds_or_none("ttl", ttl, SHORTEST_LEASE),
            refresh_every=seconds_or_none("refresh_every", refresh_every),
            retry_refresh_within=seconds_or_none("retry_refresh_within", retry_refresh_within),
        )
        return NamedSemaphore(target)

    def _target(self, name: str, limit: int | None, **settings: Any) -> Target:
        check_text("name", name)
        return Target(
            self._connection, name, name.encode(), Meter(name, "", limit), limit=limit, **settings
        )

    def _list(self, pattern: str = "*") -> Steps[dict[str, Status]]:
        """The semaphores whose names match a `SCAN` pattern. It walks the whole keyspace."""
        found = yield from self._target(pattern, None).perform("list")
        return {each["name"]: Status(**each["status"]) for each in found}

    list, alist = both_forms(_list)
