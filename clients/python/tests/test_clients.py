"""Every kind of redis-py client, and the settings that it brings along. Runs on the oldest too."""

import ssl

import pytest
import redis
import testbed
import trustme
from cryptography.hazmat.primitives import serialization
from redis_semaphore_native import (
    CommandDeniedError,
    PermanentBackendError,
    RedisConnectionError,
    Semaphore,
    SemaphoreConfig,
)
from support import one_node_cluster, queued, soon
from testbed import HOST


async def hand_over(form, client, config):
    """Uses every connection: those for acquires, for refreshes and for the inbox."""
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


async def test_names_are_encoded_as_the_client_encodes_them(form, server, client):
    config = SemaphoreConfig("café", 1)
    async with form.holding(form.semaphore(server, config, encoding="latin-1")):
        assert client.zcard(b"semaphore:caf\xe9:owners") == 1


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


async def test_a_unix_socket(form, config, short_path):
    path = short_path / "a b?.sock"
    with testbed.server(f'unixsocket "{path}"'):
        await hand_over(form, form.redis.Redis(unix_socket_path=str(path), db=2), config())


async def test_a_password_of_any_bytes(form, own_server, config):
    password = b"p@ss /#?%\xff"
    redis.Redis(HOST, own_server.port).config_set("requirepass", password)
    await hand_over(form, form.client(own_server, password=password), config())


async def test_a_provider_that_is_only_async_is_asked_for_each_connection(form, own_server, config):
    class Vault(redis.CredentialProvider):
        password = "first"

        async def get_credentials_async(self):
            return "app", self.password

    admin = redis.Redis(HOST, own_server.port)
    admin.execute_command("ACL SETUSER", "app", "on", ">first", "~*", "+@all")
    semaphore = form.semaphore(own_server, config(), credential_provider=(vault := Vault()))
    async with form.holding(semaphore):
        vault.password = "second"
        admin.execute_command("ACL SETUSER", "app", "resetpass", ">second")
        assert admin.client_kill_filter(user="app") == 3
        assert await form.refresh(semaphore)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    (folder / "authorities").mkdir()
    authority.cert_pem.write_to_path(folder / "authorities/ca.pem")
    issued = authority.issue_cert(HOST)
    issued.private_key_and_cert_chain_pem.write_to_path(folder / "both.pem")
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    sealed = (serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"sesame"))
    (folder / "sealed.key").write_bytes(key.private_bytes(serialization.Encoding.PEM, *sealed))
    return folder


@pytest.fixture(scope="module")
def tls_server(certificates):
    with testbed.server() as server:
        ca, pem = str(certificates / "authorities/ca.pem"), str(certificates / "both.pem")
        # The server's own port is the one that is known to be ours, so TLS takes it over.
        admin = redis.Redis(HOST, server.port, single_connection_client=True)
        admin.config_set("port", 0)
        admin.config_set(
            *("tls-cert-file", pem, "tls-key-file", pem, "tls-ca-cert-file", ca),
            *("tls-port", server.port),
        )
        yield server


TLS = {
    "ca_certs": ({"ssl_ca_certs": "authorities/ca.pem"}, True),
    "ca_path": ({"ssl_ca_path": "authorities"}, True),
    "a constant": (
        {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_ca_certs": "authorities/ca.pem"},
        True,
    ),
    "a constant, untrusted": ({"ssl_cert_reqs": ssl.CERT_REQUIRED}, False),
    "untrusted": ({}, False),
    "unchecked by a constant": ({"ssl_cert_reqs": ssl.CERT_NONE}, True),
    "unchecked by a word": ({"ssl_cert_reqs": "none"}, True),
    "unchecked by None": ({"ssl_cert_reqs": None}, True),
    "a sealed key": (
        {"ssl_cert_reqs": None, "ssl_keyfile": "sealed.key", "ssl_password": "sesame"},
        True,
    ),
    "another name": (
        {"host": "localhost", "ssl_ca_path": "authorities", "ssl_check_hostname": True},
        False,
    ),
    "any name": (
        {"host": "localhost", "ssl_ca_path": "authorities", "ssl_check_hostname": False},
        True,
    ),
    "ciphers": (
        {
            "ssl_cert_reqs": None,
            "ssl_ciphers": "ECDHE+AESGCM",
            "ssl_min_version": ssl.TLSVersion.TLSv1_3,
        },
        True,
    ),
}


@pytest.mark.parametrize("case", TLS)
async def test_tls_options(form, tls_server, certificates, config, monkeypatch, case):
    options, is_accepted = TLS[case]
    monkeypatch.chdir(certificates)
    settings = {"host": HOST, "port": tls_server.port, "ssl_certfile": "both.pem", **options}
    pool = form.redis.ConnectionPool(connection_class=form.redis.SSLConnection, **settings)
    client = form.redis.Redis(connection_pool=pool)
    if is_accepted:
        await hand_over(form, client, config())
    else:
        with pytest.raises(RedisConnectionError, match="certificate"):
            await form.status(Semaphore(client, config()))


async def test_tls_as_the_clients_own_arguments(form, tls_server, certificates, config):
    ca, pem = (certificates / "authorities/ca.pem").read_text(), str(certificates / "both.pem")
    client = form.client(tls_server, ssl=True, ssl_ca_data=ca, ssl_certfile=pem, ssl_keyfile=pem)
    await hand_over(form, client, config())


@pytest.fixture(scope="module")
def sentinels():
    with testbed.sentinels("user app on >data ~* +@all") as deployment:
        yield deployment


async def test_sentinels_and_their_primary_each_get_their_own_login(form, sentinels, config):
    watchers = [redis.Redis(HOST, sentinel.port) for sentinel in sentinels.sentinels]
    for watcher in watchers:
        watcher.execute_command("ACL SETUSER", "watch", "on", ">eyes", "+@all")
    logins = {"username": "app", "password": "data", "db": 1}
    client = form.sentinel(
        sentinels, sentinel_kwargs={"username": "watch", "password": "eyes"}, **logins
    )
    await hand_over(form, client, config())
    primary = redis.Redis(HOST, sentinels.primary().port)
    assert {each["db"] for each in primary.client_list() if each["user"] == "app"} == {"1"}
    assert "watch" in {each["user"] for watcher in watchers for each in watcher.client_list()}


@pytest.fixture(scope="module")
def cluster():
    # It announces an address that it doesn't listen on, as behind NAT.
    user = "user shop on >secret ~* +@all -sem.cleanup"
    with one_node_cluster("cluster-announce-ip 127.0.0.2", user) as node:
        yield node


def remap(address):
    return HOST, address[1]


async def test_a_cluster_client_brings_its_address_map_and_its_credentials(form, cluster, config):
    client = form.cluster(cluster, address_remap=remap, username="shop", password="secret")
    await hand_over(form, client, config(cluster_hash_tags=True))
    with pytest.raises(CommandDeniedError, match="no permissions"):
        await form.cleanup(Semaphore(client, config(cluster_hash_tags=True)))


async def test_a_cluster_says_which_option_an_untagged_name_needs(form, cluster, config):
    with pytest.raises(PermanentBackendError, match="cluster_hash_tags=True"):
        await form.acquire(Semaphore(form.cluster(cluster, address_remap=remap), config()))
