"""Every kind of redis-py client for a single server, and the settings that it brings along."""

import ssl
import tempfile

import pytest
import redis
import testbed
import trustme
from redis_semaphore_native import RedisConnectionError, Semaphore, SemaphoreConfig
from support import queued, soon
from testbed import HOST


async def hand_over(form, client, config):
    """Uses both kinds of connection: the one for calls and the one for waits."""
    holder, waiter = Semaphore(client, config), Semaphore(client, config)
    async with form.holding(holder):
        call = form.start("acquire", waiter)
        await queued(holder)
        assert await form.refresh(holder)
    granted = await soon(call)
    assert [lease.identifier for lease in waiter.status().holders] == [granted.identifier]
    assert await form.release(waiter)


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("decoded", [False, True], ids=["bytes", "decoded"])
async def test_either_protocol_decoded_or_not(form, server, config, protocol, decoded):
    client = form.client(server, protocol=protocol, decode_responses=decoded)
    await hand_over(form, client, config())


async def test_a_url_with_a_user_and_a_database(form, config):
    users = ("user default off", "user shop on >secret ~semaphore:* +@all")
    with testbed.server(*users) as server:
        url = f"redis://shop:secret@{HOST}:{server.port}/3"
        await hand_over(form, form.redis.Redis.from_url(url), config())
        assert list(redis.Redis.from_url(url).info("keyspace")) == ["db3"]


async def test_a_blocking_pool_of_one(form, server, config):
    pool = form.redis.BlockingConnectionPool(host=HOST, port=server.port, max_connections=1)
    await hand_over(form, form.redis.Redis(connection_pool=pool), config())


async def test_a_credential_provider(form, config):
    provider = redis.UsernamePasswordCredentialProvider("default", "secret")
    with testbed.server("requirepass secret") as server:
        await hand_over(form, form.client(server, credential_provider=provider), config())


async def test_a_unix_socket(form, config):
    # pytest's own folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory() as folder, testbed.server(f"unixsocket {folder}/s"):
        await hand_over(form, form.redis.Redis(unix_socket_path=f"{folder}/s"), config())


async def test_names_are_encoded_as_the_client_encodes_them(form, server, client):
    config = SemaphoreConfig("café", 1)
    async with form.holding(form.semaphore(server, config, encoding="latin-1")):
        assert client.zcard(b"semaphore:caf\xe9:owners") == 1


async def test_tls_with_the_clients_certificates(form, own_server, config, tmp_path):
    authority, ca, pem = trustme.CA(), str(tmp_path / "ca.pem"), str(tmp_path / "both.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem)
    # The server's own port is the one that is known to be ours, so TLS takes it over.
    admin = redis.Redis(HOST, own_server.port, single_connection_client=True)
    admin.config_set("port", 0)
    admin.config_set(
        *("tls-cert-file", pem, "tls-key-file", pem, "tls-ca-cert-file", ca),
        *("tls-port", own_server.port),
    )
    mine = {"ssl": True, "ssl_certfile": pem, "ssl_keyfile": pem}

    await hand_over(form, form.client(own_server, ssl_ca_certs=ca, **mine), config())
    with pytest.raises(RedisConnectionError) as raised:
        await form.status(form.semaphore(own_server, config(), **mine))
    assert isinstance(raised.value.original.__context__, ssl.SSLCertVerificationError)


class Tunnel(redis.Connection):
    pass


@pytest.mark.parametrize(
    "options",
    [
        {"connection_class": Tunnel},
        {"redis_connect_func": print},
        {"ssl_validate_ocsp": True, "connection_class": redis.SSLConnection},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_setting_that_cannot_be_carried_over_is_refused_by_name(server, config, options):
    pool = redis.ConnectionPool(host=HOST, port=server.port, **options)
    with pytest.raises(TypeError, match=next(iter(options))):
        Semaphore(redis.Redis(connection_pool=pool), config()).acquire()
