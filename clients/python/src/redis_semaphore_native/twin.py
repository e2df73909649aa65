"""Makes asyncio clients that reach the same servers as the application's, with its credentials.

The application's own connections won't do: waiters would drain its pool, its socket timeout would
cut a wait short, and an asyncio client works only on the loop that the application may block.
"""

import asyncio
import inspect
import time
from collections.abc import Mapping
from typing import Any

import redis
import redis.asyncio as aioredis
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from . import background

Client = redis.Redis | redis.RedisCluster | aioredis.Redis | aioredis.RedisCluster
Address = tuple[str, int]

DEFAULT_SOCKET_TIMEOUT = 5.0
# How often the Sentinels are asked for the primary, and how long a call stays for their answer.
INQUIRY_PERIOD = 2.0
INQUIRY_WAIT = 0.05

_COPIED = (
    *("db", "username", "password", "client_name", "encoding", "encoding_errors"),
    *("socket_connect_timeout", "socket_keepalive", "socket_keepalive_options"),
)
_PLAIN_CONNECTIONS = (
    *(redis.Connection, redis.UnixDomainSocketConnection, redis.SentinelManagedConnection),
    *(aioredis.Connection, aioredis.UnixDomainSocketConnection, aioredis.SentinelManagedConnection),
)
_TLS_CONNECTIONS = (
    *(redis.SSLConnection, redis.SentinelManagedSSLConnection),
    *(aioredis.SSLConnection, aioredis.SentinelManagedSSLConnection),
)


class Twin:
    """`calls` finds the primary by itself. A wait goes straight to the node that it last found."""

    def __init__(self, client: Client) -> None:
        self._waits: dict[Address | None, aioredis.Redis] = {}
        self._sentinels: list[aioredis.Redis] = []
        self.calls: Any
        if isinstance(client, redis.RedisCluster | aioredis.RedisCluster):
            self._copy_cluster(client)
        elif isinstance(
            pool := client.connection_pool,
            redis.SentinelConnectionPool | aioredis.SentinelConnectionPool,
        ):
            self._copy_sentinel(pool)
        else:
            self._options = _options_of_server(pool)
            self.calls = aioredis.Redis(**self._options)
        self.socket_timeout: float = self._options["socket_timeout"]

    def _copy_cluster(self, client: Any) -> None:
        settings = dict(client.get_connection_kwargs())
        # The one in the settings is redis-py's own.
        settings["redis_connect_func"] = getattr(client, "user_on_connect_func", None)
        connection_class = settings.get("connection_class", redis.Connection)
        self._options = _options_from(settings, connection_class, aioredis.RedisCluster)
        known = [*client.nodes_manager.startup_nodes.values(), *client.get_nodes()]
        self.calls = aioredis.RedisCluster(
            startup_nodes=[ClusterNode(node.host, node.port) for node in known],
            address_remap=client.nodes_manager.address_remap,
            require_full_coverage=False,
            **self._options,
        )

    def _copy_sentinel(self, pool: Any) -> None:
        self._options = _options_from(pool.connection_kwargs, pool.connection_class, aioredis.Redis)
        original = pool.sentinel_manager
        self._sentinels = [
            aioredis.Redis(**_options_of_server(sentinel.connection_pool))
            for sentinel in original.sentinels
        ]
        manager: Any = aioredis.Sentinel([], original.min_other_sentinels)
        manager.sentinels = list(self._sentinels)
        # redis-py has no public way to read this option.
        manager._force_master_ip = getattr(original, "_force_master_ip", None)
        self.calls = manager.master_for(
            pool.service_name, connection_pool_class=_SentinelPool, **self._options
        )

    async def call(self, command: str, key: str, *arguments: str | int) -> Any:
        if self._sentinels:
            await self.calls.connection_pool.check_primary()
        if not isinstance(self.calls, aioredis.RedisCluster):
            return await self.calls.execute_command(command, key, *arguments)
        await self.calls.initialize()
        # Naming the node turns off redis-py's retries, and its search for the command's keys.
        node = self.calls.get_node_from_key(key)
        return await self.calls.execute_command(command, key, *arguments, target_nodes=node)

    async def wait(self, command: str, key: str, *arguments: str | int) -> Any:
        """Like `call`, with no socket timeout and on a connection that no call needs."""
        address = self._primary_of(key)
        if address not in self._waits:
            options: dict[str, Any] = {**self._options, "socket_timeout": None}
            if address:
                options["host"], options["port"] = address
            self._waits[address] = aioredis.Redis(**options)
        client: Any = self._waits[address]
        return await client.execute_command(command, key, *arguments)

    def _primary_of(self, key: str) -> Address | None:
        if isinstance(self.calls, aioredis.RedisCluster):
            node: Any = self.calls.get_node_from_key(key)
            return node.host, node.port
        return self.calls.connection_pool.master_address if self._sentinels else None

    async def close(self) -> None:
        for client in (self.calls, *self._waits.values(), *self._sentinels):
            await client.aclose()


class _SentinelPool(aioredis.SentinelConnectionPool):
    """Leaves a replaced primary that still answers. redis-py asks only when it connects."""

    _inquiry: asyncio.Task[Any] | None = None
    _asked_at = 0.0

    async def check_primary(self) -> None:
        now = time.monotonic()
        if not self._inquiry or (self._inquiry.done() and now >= self._asked_at + INQUIRY_PERIOD):
            pool: Any = self
            self._inquiry, self._asked_at = background.spawn(pool.get_master_address()), now
        if not self._inquiry.done():
            await background.ends_within(self._inquiry, self._asked_at + INQUIRY_WAIT - now)

    async def release(self, connection: Any) -> None:
        # A change of primary closes the idle connections, but not one that was in use just then.
        if (connection.host, connection.port) != self.master_address:
            await connection.disconnect(nowait=True)
        await super().release(connection)


def _options_of_server(pool: Any) -> dict[str, Any]:
    settings = pool.connection_kwargs
    options = _options_from(settings, pool.connection_class, aioredis.Redis)
    if "path" in settings:
        return {**options, "unix_socket_path": settings["path"]}
    return options | {name: settings[name] for name in ("host", "port") if name in settings}


def _options_from(
    settings: Mapping[str, Any], connection_class: type, twin_class: type
) -> dict[str, Any]:
    if connection_class not in _PLAIN_CONNECTIONS + _TLS_CONNECTIONS:
        raise _cannot_copy(f"connection_class={connection_class.__name__}")
    if settings.get("redis_connect_func"):
        raise _cannot_copy("redis_connect_func")
    options = {name: settings[name] for name in _COPIED if name in settings}
    options["socket_timeout"] = settings.get("socket_timeout") or DEFAULT_SOCKET_TIMEOUT
    options["socket_connect_timeout"] = (
        options.get("socket_connect_timeout") or options["socket_timeout"]
    )
    # RESP2 connects in fewer steps, and on RESP3 redis-py 5's asyncio client ignores MOVED.
    options["protocol"] = 2
    # The rules decide what is retried, and for how long.
    options["retry"] = Retry(NoBackoff(), 0)
    options["max_connections"] = 2**31 - 1
    if provider := settings.get("credential_provider"):
        options["credential_provider"] = _Credentials(provider)
    if connection_class in _TLS_CONNECTIONS or settings.get("ssl"):
        options |= _tls_options_from(settings, twin_class)
    return options


def _tls_options_from(settings: Mapping[str, Any], twin_class: type) -> dict[str, Any]:
    accepted = inspect.signature(twin_class).parameters
    options: dict[str, Any] = {"ssl": True}
    for name, value in settings.items():
        if name.startswith("ssl_") and name in accepted:
            options[name] = value
        elif name.startswith("ssl_") and value:
            # Leaving it out could weaken the check of the server's certificate.
            raise _cannot_copy(name)
    return options


def _cannot_copy(option: str) -> TypeError:
    return TypeError(
        f"a semaphore opens redis.asyncio connections of its own, and can't give them this "
        f"client's {option}: pass it a client without that option"
    )


class _Credentials(redis.CredentialProvider):
    """Asks the application's provider, without taking over its renewal callbacks."""

    def __init__(self, provider: Any) -> None:
        self._provider = provider

    def get_credentials(self) -> Any:
        return self._provider.get_credentials()

    async def get_credentials_async(self) -> Any:
        if type(self._provider).get_credentials is redis.CredentialProvider.get_credentials:
            return await self._provider.get_credentials_async()
        return await asyncio.to_thread(self._provider.get_credentials)
