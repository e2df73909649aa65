//! Waits and leases carry on while the primary changes under them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use redis_semaphore_client::{Client, Error, Options, Permit, Result, Semaphore};
use testbed::{Cluster, Port, Proxy, Sentinels, Server, wait_until};

use crate::support::*;

const SHORT_GRACE: &str = "semaphore.failover-grace 1000";

/// One client that holds, and waits behind itself three times.
struct Contest {
    holder: Permit,
    waiters: Vec<Started<Result<Permit>>>,
    /// A moment well after the last waiter came, and well before the fault.
    afterwards: Instant,
}

impl Contest {
    fn on(semaphore: &Semaphore, primary: &Server) -> Self {
        let holder = ok(semaphore.clone().ttl(Duration::from_secs(30)).acquire());
        let join = |place| {
            let waiter = start(semaphore.request().owner(format!("waiter-{place}")).acquire());
            wait_for_count(primary, "waiters", place);
            let_age(primary, 400);
            waiter
        };
        let (waiters, afterwards) = ((1..=3).map(join).collect(), Instant::now());
        let_age(primary, 400);
        Self { holder, waiters, afterwards }
    }

    #[track_caller]
    fn continues_on(mut self, primary: &Server) {
        wait_for_count(primary, "waiters", 3);
        let (mut rival, seniority) = (primary.connect(), self.afterwards.elapsed().as_millis());
        rival.send(format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER rival BLOCK 0 SENIORITY {seniority}"));
        wait_for_count(primary, "waiters", 4);
        assert_eq!(queue(primary), ["waiter-1", "waiter-2", "waiter-3", "rival"]);

        let (first_token, before) = (self.holder.token(), expiry(primary, &self.holder));
        wait_until("the holder refreshes there", || expiry(primary, &self.holder) > before);
        assert!(!self.waiters.iter_mut().any(Started::is_done));
        ok(self.holder.release());
        for waiter in self.waiters {
            assert!(waiter.finish().unwrap().token() > first_token);
        }
    }
}

fn through_sentinel_failover(fail: fn(&mut Server)) {
    let (mut group, dead) = (Sentinels::start(&[SHORT_GRACE]), Port::reserve());
    let nodes =
        group.sentinels.iter().map(|sentinel| format!("&node=127.0.0.1:{}", sentinel.port()));
    let (dead, nodes) = (dead.number(), nodes.collect::<String>());
    let url = format!("redis://127.0.0.1:{dead}?sentinel={}{nodes}", Sentinels::SERVICE);
    let contest = Contest::on(&semaphore(&url), &group.nodes[0]);
    group.nodes[1..].iter().for_each(|replica| replica.catch_up(&group.nodes[0]));
    fail(&mut group.nodes[0]);
    contest.continues_on(&group.nodes[group.successor_of(0)]);
}

#[test]
fn sentinel_replaces_a_dead_primary() {
    through_sentinel_failover(Server::kill);
}

#[test]
fn sentinel_replaces_a_frozen_primary() {
    through_sentinel_failover(|primary| primary.freeze());
}

#[test]
fn a_holder_leaves_a_primary_that_does_not_know_it_was_replaced() {
    let group = Sentinels::start(&[SHORT_GRACE]);
    let url = format!("{}?sentinel={}", group.sentinels[0].url(), Sentinels::SERVICE);
    let permit = ok(semaphore(&url).ttl(Duration::from_secs(30)).acquire());
    group.nodes[1..].iter().for_each(|replica| replica.catch_up(&group.nodes[0]));
    group.nodes[0].connect().ok("ACL SETUSER default -slaveof -replicaof -multi");
    let mut sentinel = group.sentinels[0].connect();
    wait_until("the failover starts", || {
        sentinel.call(format!("SENTINEL FAILOVER {}", Sentinels::SERVICE)) == "OK"
    });
    let primary = &group.nodes[group.successor_of(0)];
    let before = expiry(primary, &permit);
    wait_until("the holder refreshes there", || expiry(primary, &permit) > before);
    ok(permit.release());
}

/// The URL names only the node that is about to fail.
fn through_cluster_failover(fail: fn(&mut Server, &Server)) {
    let mut cluster = Cluster::start(&[SHORT_GRACE]);
    let index = cluster.primary_of(NAME);
    let [primary, replica] = cluster.nodes.get_disjoint_mut([index, index + 3]).unwrap();
    let contest = Contest::on(&semaphore(&primary.url()), primary);
    replica.catch_up(primary);
    fail(primary, replica);
    contest.continues_on(replica);
}

#[test]
fn a_cluster_replaces_a_frozen_primary() {
    through_cluster_failover(|primary, _| primary.freeze());
}

#[test]
fn a_cluster_fails_over_by_plan() {
    through_cluster_failover(|_, replica| drop(replica.connect().ok("CLUSTER FAILOVER")));
}

#[test]
fn a_group_and_a_rate_count_across_a_planned_failover() {
    let cluster = Cluster::start(&[SHORT_GRACE]);
    let index = cluster.primary_of(NAME);
    let (primary, replica) = (&cluster.nodes[index], &cluster.nodes[index + 3]);
    let client = client(&primary.url());
    let (calls, rate) = (client.semaphore(NAME).limit(5), client.rate_limiter(OTHER, 50, LONG_TTL));
    let call = || calls.request().group("acme").group_limit(1).and(&rate).permits(10).acquire();
    let holder = ok(call());
    let waiter = start(call());
    wait_for_count(primary, "waiters", 1);
    replica.connect().ok("CLUSTER FAILOVER");
    wait_for_count(replica, "waiters", 1);
    wait_for_count(replica, "grace", 0);
    assert_eq!((ok(holder.shares()[1].refund(3)), used(replica)), (7, [1, 7]));
    ok(holder.release());
    let _second = waiter.finish().unwrap();
    assert_eq!(used(replica), [1, 17]);
}

#[test]
fn a_bound_lease_outlives_a_planned_failover() {
    let cluster = Cluster::start(&[SHORT_GRACE]);
    let index = cluster.primary_of(NAME);
    let (primary, replica) = (&cluster.nodes[index], &cluster.nodes[index + 3]);
    let permit = ok(semaphore(&primary.url()).request().bind().acquire());
    replica.connect().ok("CLUSTER FAILOVER");
    wait_until("the roles have changed", || primary.connect().info("role") == "slave");
    ok(permit.release());
}

#[test]
fn a_slot_moves_key_by_key() {
    let cluster = Cluster::start(&[SHORT_GRACE]);
    let from = cluster.primary_of(NAME);
    let to = (from + 1) % 3;
    let semaphore = semaphore(&cluster.nodes[to].url());
    let contest = Contest::on(&semaphore, &cluster.nodes[from]);
    let (mut source, mut target) = (cluster.nodes[from].connect(), cluster.nodes[to].connect());
    let slot = source.ok(format!("CLUSTER KEYSLOT {NAME}")).int();
    target.ok(format!("CLUSTER SETSLOT {slot} IMPORTING {}", cluster.id(from)));
    source.ok(format!("CLUSTER SETSLOT {slot} MIGRATING {}", cluster.id(to)));

    let newcomer = start(semaphore.request().priority(-1).acquire());
    wait_until("a call is refused", || errors(&cluster.nodes[from], "TRYAGAIN") > 0);
    for key in source.ok(format!("CLUSTER GETKEYSINSLOT {slot} 10")).list() {
        source.ok(format!("MIGRATE 127.0.0.1 {} {} 0 60000", cluster.nodes[to].port(), key.text()));
    }
    for node in [&mut target, &mut source] {
        node.ok(format!("CLUSTER SETSLOT {slot} NODE {}", cluster.id(to)));
    }
    wait_for_count(&cluster.nodes[to], "waiters", 4);
    drop(newcomer);
    contest.continues_on(&cluster.nodes[to]);

    let untagged = finish(client(&cluster.nodes[0].url()).mutex("plain").lock()).unwrap_err();
    assert!(untagged.to_string().contains("{plain}"), "{untagged}");
}

#[test]
fn a_wait_carries_on_through_a_crash_and_its_grace_period() {
    let mut server = Server::with(&["semaphore.failover-grace 600000"]);
    let semaphore = semaphore(&server.url());
    server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 TTL 600000"));
    let mut waiter = start(semaphore.acquire());
    wait_for_count(&server, "waiters", 1);
    server.kill();
    server.restart();
    wait_for_count(&server, "waiters", 1);

    let refusal = finish(semaphore.try_acquire()).unwrap_err();
    assert!(matches!(refusal, Error::Grace { left } if left > Duration::from_secs(400)));
    assert!(refusal.is_transient() && !waiter.is_done());
    server.connect().ok("SEM.ENDGRACE");
    ok(waiter.finish().unwrap().release());
}

#[test]
fn a_wait_survives_a_demotion_and_a_try_sits_out_a_short_grace() {
    let [server, other] = [(); 2].map(|()| Server::with(&["semaphore.failover-grace 800"]));
    let client = client(&server.url());
    let semaphore = client.semaphore(NAME);
    ok(semaphore.set_limit(0));
    let waiter = start(semaphore.clone().limit(1).acquire());
    wait_for_count(&server, "waiters", 1);
    server.follow(&other);
    server.connect().ok("REPLICAOF NO ONE");
    assert!(ok(client.mutex("free").try_lock()).is_some());
    ok(waiter.finish().unwrap().release());
}

#[test]
fn a_node_that_was_removed_from_its_cluster_does_not_empty_the_map() {
    let cluster = Cluster::start(&[]);
    let index = cluster.primary_of(NAME);
    let (primary, removed) = (&cluster.nodes[index], &cluster.nodes[(index + 1) % 3 + 3]);
    // The other nodes are slower to answer a lookup than the one in the URL.
    let others = cluster.nodes.iter().filter(|node| node.port() != removed.port());
    let proxies = Vec::from_iter(others.map(|node| (node.port(), Proxy::to(node.port()))));
    proxies.iter().for_each(|(_, proxy)| proxy.delay(Duration::from_millis(20)));
    let ports =
        HashMap::<_, _>::from_iter(proxies.iter().map(|(port, proxy)| (*port, proxy.port())));
    let options = Options::default()
        .map_addresses(move |(host, port)| Ok((host, *ports.get(&port).unwrap_or(&port))));
    let client = Client::open_with(&removed.url(), options).unwrap();
    let holder = ok(client.semaphore(NAME).limit(1).ttl(SHORT_TTL * 2).acquire());
    // This is what `redis-cli --cluster del-node` ends with.
    removed.connect().ok("CLUSTER RESET SOFT");
    for _ in 0..3 {
        assert_eq!(ok(client.primaries()).len(), 3);
    }
    wait_for_refresh(&holder);
    ok(holder.release());
    assert_eq!(status(primary)["holders"], 0);
}
