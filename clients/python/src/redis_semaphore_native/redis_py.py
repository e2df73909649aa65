"""Says in the native client's terms where a redis-py client connects, and how it logs in."""

import asyncio
import os
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

import redis
import redis.asyncio as aioredis

from .route import Route

Query = list[tuple[str, object]]

_CLUSTERS = (redis.RedisCluster, aioredis.RedisCluster)
_PLAIN = (
    *(redis.Connection, redis.UnixDomainSocketConnection, redis.SentinelManagedConnection),
    *(aioredis.Connection, aioredis.UnixDomainSocketConnection, aioredis.SentinelManagedConnection),
)
_SECURE = (
    *(redis.SSLConnection, redis.SentinelManagedSSLConnection),
    *(aioredis.SSLConnection, aioredis.SentinelManagedSSLConnection),
)
# These options ask more of a server's certificate than the native client checks.
_CHECKS_NOT_MADE = ssl.VERIFY_CRL_CHECK_CHAIN
_MODE_NAMES = {mode.value: mode.name for mode in ssl.VerifyMode}
_PATHS = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_ca_path")


def pool_of(client: object) -> object:
    """What a client's settings belong to."""
    if isinstance(client, _CLUSTERS):
        return client
    if isinstance(client, redis.Redis | aioredis.Redis):
        return client.connection_pool
    raise TypeError(
        f"client must be a URL, or a Redis or RedisCluster from redis or redis.asyncio, "
        f"not {type(client).__name__}; for Sentinel, pass sentinel.master_for(...)"
    )


def route_of(pool: Any) -> Route:
    query: Query = []
    sentinel_login = address_map = None
    if isinstance(pool, _CLUSTERS):
        server = _Server.of_cluster(pool)
        known = [*pool.nodes_manager.startup_nodes.values(), *pool.get_nodes()]
        addresses = sorted({_address(node.host, node.port) for node in known})
        address_map = pool.nodes_manager.address_remap
    elif isinstance(pool, redis.SentinelConnectionPool | aioredis.SentinelConnectionPool):
        server, manager = _Server.of_pool(pool), pool.sentinel_manager
        sentinels = [_Server.of_pool(sentinel.connection_pool) for sentinel in manager.sentinels]
        if not sentinels:
            raise ValueError("the Sentinel client has no addresses")
        addresses = sorted(sentinel.address() for sentinel in sentinels)
        first = sentinels[0]
        query += [("sentinel", pool.service_name), ("sentinel_ssl", first.is_secure)]
        query += [(f"sentinel_{option}", value) for option, value in first.tls()]
        sentinel_login = first.login()
        # redis-py has no public way to read this option.
        if host := getattr(manager, "_force_master_ip", None):
            address_map = _SameHost(host)
    else:
        server = _Server.of_pool(pool)
        addresses = [] if "path" in server.settings else [server.address()]

    settings, database = server.settings, int(server.settings.get("db") or 0)
    query += [("node", address) for address in addresses[1:]] + server.tls()
    if name := settings.get("client_name"):
        query.append(("client_name", name))
    if addresses:
        start = f"{'rediss' if server.is_secure else 'redis'}://{addresses[0]}/{database}"
    else:
        start = f"unix://{quote(os.path.abspath(settings['path']))}"
        query.append(("db", database))
    return Route(
        f"{start}?{urlencode(query)}",
        credentials=server.login(),
        sentinel_credentials=sentinel_login,
        address_map=address_map and _AddressMap(address_map),
        first_contact=settings.get("socket_timeout") or Route.first_contact,
        socket_timeout=settings.get("socket_timeout") or None,
        encoding=(settings.get("encoding", "utf-8"), settings.get("encoding_errors", "strict")),
    )


def _address(host: str, port: int | str) -> str:
    # The system takes these to mean this machine.
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _Server:
    """The settings of the connections to one kind of server."""

    def __init__(self, settings: Mapping[str, Any], connection_class: type) -> None:
        if connection_class not in _PLAIN + _SECURE:
            raise _cannot_copy(f"connection_class={connection_class.__name__}")
        if settings.get("redis_connect_func"):
            raise _cannot_copy("redis_connect_func")
        self.settings = settings
        self.is_secure = connection_class in _SECURE or bool(settings.get("ssl"))

    @classmethod
    def of_pool(cls, pool: Any) -> "_Server":
        return cls(pool.connection_kwargs, pool.connection_class)

    @classmethod
    def of_cluster(cls, client: Any) -> "_Server":
        settings = dict(client.get_connection_kwargs())
        # The one in the settings is redis-py's own.
        settings["redis_connect_func"] = getattr(client, "user_on_connect_func", None)
        return cls(settings, settings.get("connection_class", redis.Connection))

    def address(self) -> str:
        return _address(self.settings.get("host", "localhost"), self.settings.get("port", 6379))

    def login(self) -> "_Login | None":
        get = self.settings.get
        given = get("credential_provider") or (get("username"), get("password"))
        return None if given == (None, None) else _Login(given, get("encoding", "utf-8"))

    def tls(self) -> Query:
        if not self.is_secure:
            return []
        given = {name: value for name, value in self.settings.items() if name.startswith("ssl_")}
        checks: Any = given.pop("ssl_cert_reqs", "required") or "none"
        query: Query = [("ssl_cert_reqs", _MODE_NAMES.get(checks, checks))]
        # redis-py checks the name by default from version 6 on.
        checks_name = given.pop("ssl_check_hostname", int(redis.__version__.split(".")[0]) >= 6)
        query.append(("ssl_check_hostname", bool(checks_name)))
        for name, value in given.items():
            if value:
                query += _tls_option(name, value)
        if any(name.startswith("ssl_ca_") for name, _ in query):
            # redis-py trusts these as well as the system's, and a URL in place of them.
            system = ssl.get_default_verify_paths()
            if system.cafile and os.path.getsize(system.cafile):
                query.append(("ssl_ca_certs", system.cafile))
            elif system.capath:
                query.append(("ssl_ca_path", system.capath))
        return query


def _tls_option(name: str, value: Any) -> Query:
    if name in _PATHS:
        return [(name, os.path.abspath(value))]
    match name:
        case "ssl_ca_data":
            return [(name, value if isinstance(value, str) else ssl.DER_cert_to_PEM_cert(value))]
        case "ssl_password":
            return [(name, value() if callable(value) else value)]
        case "ssl_min_version":
            is_newest = value in (ssl.TLSVersion.TLSv1_3, ssl.TLSVersion.MAXIMUM_SUPPORTED)
            return [(name, "1.3" if is_newest else "1.2")]
        case "ssl_ciphers":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.set_ciphers(value)
            numbers = (f"{suite['id'] & 0xFFFF:x}" for suite in context.get_ciphers())
            return [("ssl_suites", ",".join(numbers))]
        case "ssl_exclude_verify_flags":
            return []
        case "ssl_include_verify_flags" if not any(flag & _CHECKS_NOT_MADE for flag in value):
            return []
    # Leaving it out could weaken the check of the server's certificate.
    raise _cannot_copy(name)


def _cannot_copy(option: str) -> TypeError:
    return TypeError(
        f"a semaphore opens connections of its own, and can't give them this client's {option}: "
        f"pass it a URL, or a client without that option"
    )


@dataclass(frozen=True, repr=False)
class _Login:
    """Asks the application's provider, without taking over its renewal callbacks."""

    source: Any
    """A credential provider, or a user name and a password."""
    encoding: str

    def __hash__(self) -> int:
        # A provider may be unhashable.
        return hash(self.encoding)

    def __call__(self) -> tuple[str | None, bytes | None]:
        if isinstance(self.source, tuple):
            answer = self.source
        elif type(self.source).get_credentials is redis.CredentialProvider.get_credentials:
            answer = asyncio.run(self.source.get_credentials_async())
        else:
            answer = self.source.get_credentials()
        username, password = (None, *answer)[-2:]
        if isinstance(username, bytes):
            username = username.decode()
        if not isinstance(password, bytes | None):
            password = str(password).encode(self.encoding)
        return username or None, password or None


@dataclass(frozen=True)
class _AddressMap:
    remap: Callable[[tuple[str, int]], tuple[str, int | str]]

    def __call__(self, announced: tuple[str, int]) -> tuple[str, int]:
        host, port = self.remap(announced)
        return host, int(port)


@dataclass(frozen=True)
class _SameHost:
    host: str

    def __call__(self, announced: tuple[str, int]) -> tuple[str, int]:
        return self.host, announced[1]
