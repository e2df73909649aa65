"""Sentinel and Cluster clients, on real deployments that lose a primary or move a slot."""

from contextlib import suppress

import pytest
import redis
import testbed
from redis_semaphore_native import CommandDeniedError, PermanentBackendError, Semaphore
from support import queued, server_time, soon, until
from testbed import HOST

GRACE = "semaphore.failover-grace 500"
LEASE = {"lock_timeout": 120, "refresh_interval": 0.2}
SOCKET_TIMEOUT = 2


def sentinel_client(form, deployment):
    addresses = [(HOST, sentinel.port) for sentinel in deployment.sentinels]
    manager = form.redis.Sentinel(addresses, socket_timeout=SOCKET_TIMEOUT)
    return manager.master_for(deployment.SERVICE)


def cluster_client(form, deployment, **options):
    port = deployment.nodes[0].port
    return form.redis.RedisCluster(host=HOST, port=port, socket_timeout=SOCKET_TIMEOUT, **options)


class Scene:
    """A holder, and a waiter behind it, which both have to come through an upheaval."""

    def __init__(self, form, client, config):
        self.form = form
        self.holder, self.waiter = Semaphore(client, config), Semaphore(client, config)

    async def begin(self):
        self.granted = await self.form.acquire(self.holder)
        self.call = self.form.start("acquire", self.waiter)
        await queued(self.holder)

    async def end_on(self, primary):
        direct = redis.Redis(HOST, primary.port)
        arrived_at = server_time(direct)
        observer = Semaphore(direct, self.holder.config)

        def was_refreshed_here():
            [lease] = observer.status().holders
            return lease.expires_at > arrived_at + LEASE["lock_timeout"]

        await until("a refresh on the new primary", was_refreshed_here)
        await queued(observer)
        assert not self.call.done()
        assert await self.form.release(self.holder)
        assert (await soon(self.call)).fencing_token > self.granted.fencing_token
        assert await self.form.release(self.waiter)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_a_holder_and_a_waiter_come_through_a_sentinel_failover(form, config, fault):
    with testbed.sentinels(GRACE) as deployment:
        scene = Scene(form, sentinel_client(form, deployment), config(**LEASE))
        await scene.begin()
        old = deployment.primary()
        for replica in set(deployment.nodes) - {old}:
            replica.catch_up(old)
        getattr(old, fault)()
        await scene.end_on(deployment.successor_of(old))


async def test_a_holder_and_a_waiter_leave_a_primary_that_does_not_know_it_was_replaced(
    form, config
):
    with testbed.sentinels(GRACE) as deployment:
        scene = Scene(form, sentinel_client(form, deployment), config(**LEASE))
        await scene.begin()
        old = deployment.primary()
        for replica in set(deployment.nodes) - {old}:
            replica.catch_up(old)
        # Now the Sentinels can neither demote it nor close its clients.
        redis.Redis(HOST, old.port).execute_command(
            "ACL", "SETUSER", "default", "-slaveof", "-replicaof", "-multi", "-client|kill"
        )

        def fail_over():
            with suppress(redis.ResponseError):
                sentinel = redis.Redis(HOST, deployment.sentinels[0].port)
                return sentinel.execute_command("SENTINEL", "FAILOVER", deployment.SERVICE)

        await until("the failover to start", fail_over)
        await scene.end_on(deployment.successor_of(old))


async def test_a_holder_and_a_waiter_come_through_a_cluster_failover(form, config):
    with testbed.cluster(GRACE) as deployment:
        tagged = config(cluster_hash_tags=True, **LEASE)
        scene = Scene(form, cluster_client(form, deployment), tagged)
        await scene.begin()
        old = deployment.primary_of(tagged.key)
        deployment.nodes[deployment.nodes.index(old) + 3].catch_up(old)
        old.kill()
        await scene.end_on(deployment.primary_of(tagged.key))


@pytest.fixture(scope="module")
def cluster():
    with testbed.cluster(GRACE, "cluster-node-timeout 60000") as deployment:
        yield deployment


async def test_a_holder_and_a_waiter_follow_a_slot_move(form, cluster, config):
    tagged = config(cluster_hash_tags=True, **LEASE)
    client = cluster_client(form, cluster, protocol=3, decode_responses=True)
    scene = Scene(form, client, tagged)
    await scene.begin()
    old = cluster.primary_of(tagged.key)
    new, third = (node for node in cluster.nodes[:3] if node != old)
    source, target, other = (redis.Redis(HOST, node.port) for node in (old, new, third))
    source_id, target_id = (node.execute_command("CLUSTER MYID") for node in (source, target))
    slot = source.execute_command("CLUSTER KEYSLOT", tagged.key)

    target.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", source_id)
    source.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", target_id)
    keys = source.execute_command("CLUSTER GETKEYSINSLOT", slot, 100)
    source.migrate(HOST, new.port, keys, 0, 60_000)
    for node in (target, source, other):
        node.execute_command("CLUSTER SETSLOT", slot, "NODE", target_id)
    await scene.end_on(new)


async def test_a_cluster_client_brings_its_credentials(form, cluster, config):
    nodes = [redis.Redis(HOST, node.port) for node in cluster.nodes]
    for node in nodes:
        node.execute_command("ACL SETUSER", "shop", "on", ">secret", "~*", "+@all", "-sem.cleanup")
    client = cluster_client(form, cluster, username="shop", password="secret")
    semaphore = Semaphore(client, config(cluster_hash_tags=True))
    async with form.holding(semaphore):
        with pytest.raises(CommandDeniedError, match="no permissions"):
            await form.cleanup(semaphore)


async def test_a_cluster_says_which_option_an_untagged_name_needs(form, cluster, config):
    with pytest.raises(PermanentBackendError, match="cluster_hash_tags=True"):
        await form.acquire(Semaphore(cluster_client(form, cluster), config()))
