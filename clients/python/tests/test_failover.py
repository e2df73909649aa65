"""Deployments that lose a primary, a connection or an address."""

import pytest
import redis
import testbed
from redis_semaphore_native import Semaphore
from support import Form, one_node_cluster, queued, server_time, soon, until
from testbed import HOST, wait_until

GRACE = "semaphore.failover-grace 500"
LEASE = {"acquire_timeout": 120, "lock_timeout": 120, "refresh_interval": 0.2}


class Contest:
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


async def test_holders_and_waiters_come_through_a_sentinel_failover(config):
    with testbed.sentinels(GRACE) as deployment:
        contests = []
        for form in (Form(is_async=False), Form(is_async=True)):
            own = config(namespace=str(form.is_async), **LEASE)
            contests.append(Contest(form, form.sentinel(deployment), own))
            await contests[-1].begin()
        old = deployment.primary()
        for replica in set(deployment.nodes) - {old}:
            replica.catch_up(old)
        old.kill()
        for scene in contests:
            await scene.end_on(deployment.successor_of(old))


async def test_a_cluster_client_comes_through_frozen_primaries_and_a_failover(config):
    form, tagged = Form(is_async=True), config(cluster_hash_tags=True, **LEASE)
    with testbed.cluster(GRACE, "cluster-node-timeout 2000") as deployment:
        client = form.cluster(deployment.nodes[0], socket_timeout=1)
        scene = Contest(form, client, tagged)
        await scene.begin()
        old = deployment.primary_of(tagged.key)
        for primary in deployment.nodes[:3]:
            primary.freeze()
        assert await scene.holder.await_lock_lost(3) is False
        for primary in deployment.nodes[:3]:
            primary.thaw()
        await scene.end_on(old := deployment.primary_of(tagged.key))

        await scene.begin()
        [replica] = replicas_of(old, deployment)
        replica.catch_up(old)
        old.kill()
        await scene.end_on(deployment.primary_of(tagged.key))


def replicas_of(primary, deployment):
    def followed(node):
        return redis.Redis(HOST, node.port).info("replication").get("master_port")

    return wait_until(
        "a replica", lambda: [n for n in deployment.nodes if followed(n) == primary.port]
    )


@pytest.fixture(scope="module")
def node():
    with one_node_cluster(GRACE, "cluster-announce-ip 127.0.0.1") as node:
        yield node


async def test_a_one_node_cluster_may_drop_its_connections(form, node, config):
    scene = Contest(form, form.cluster(node), config(cluster_hash_tags=True, **LEASE))
    await scene.begin()
    redis.Redis(HOST, node.port).client_kill_filter(_type="normal")
    await scene.end_on(node)


async def test_a_cluster_node_at_maxclients_is_retried(form, node, config):
    client = form.cluster(node, client_name=f"late-{form.is_async}")
    semaphore = Semaphore(client, config(cluster_hash_tags=True))
    admin = redis.Redis(HOST, node.port, single_connection_client=True)
    admin.config_resetstat()
    admin.config_set("maxclients", 1)
    call = form.start("acquire", semaphore)
    await until("refusals", lambda: admin.info("stats")["rejected_connections"] >= 2)
    admin.config_set("maxclients", 1000)
    assert await form.release((await soon(call)).lease)


@pytest.mark.parametrize("kind", ["url", "redis-py"])
async def test_cluster_nodes_may_change_address_behind_a_stable_seed(config, kind):
    form = Form(is_async=False)
    with one_node_cluster(GRACE, "cluster-announce-ip 127.0.0.2") as node:
        admin = redis.Redis(HOST, node.port)
        admin.config_set("bind", f"{HOST} 127.0.0.2")
        client = node.url if kind == "url" else form.cluster(node, dynamic_startup_nodes=False)
        scene = Contest(form, client, config(cluster_hash_tags=True, **LEASE))
        await scene.begin()
        admin.config_set("bind", f"{HOST} 127.0.0.3", "cluster-announce-ip", "127.0.0.3")
        admin.client_kill_filter(_type="normal")
        await scene.end_on(node)


async def test_a_failover_behind_one_name_is_followed(config, short_path):
    """A link to a socket stands in for a DNS record: each new connection resolves it again."""
    form, link = Form(is_async=True), short_path / "primary"
    with (
        testbed.server(GRACE, f"unixsocket {short_path}/old") as old,
        testbed.server(GRACE, f"unixsocket {short_path}/new") as new,
    ):
        new.follow(old)
        link.symlink_to("old")
        scene = Contest(form, form.redis.Redis(unix_socket_path=str(link)), config(**LEASE))
        await scene.begin()
        redis.Redis(HOST, old.port).execute_command("FAILOVER")
        await until("the switch", lambda: redis.Redis(HOST, new.port).role()[0] == b"master")
        (short_path / "next").symlink_to("new")
        (short_path / "next").replace(link)
        await scene.end_on(new)
