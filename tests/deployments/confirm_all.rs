//! `semaphore.confirm all`: a failover or a crash with no grace period, and the doubts that bring one back.

use testbed::{Cluster, Connection, Launch, Partition, Reply, Sentinels, Server, wait_until};

use crate::support::*;

const ALL: &str = "semaphore.confirm all";
/// A grace period would outlast the test, so any grant shows that there was none.
const CONFIG: [&str; 2] = [ALL, LONG_GRACE];

/// Takes the only permit of [`NAME`], with a lease that the grace period would cover.
fn hold_briefly(client: &mut Connection) -> i64 {
    client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER holder TTL 300000 BLOCK 0"))["token"].int()
}

fn is_granted(reply: Reply) -> bool {
    !reply.is_nil() && reply.code().is_none()
}

#[track_caller]
fn assert_carries_on(successor: &Server, token: i64) {
    let mut client = successor.connect();
    wait_until("it grants", || {
        is_granted(client.call(format!("SEM.ACQUIRE {NAME}:other LIMIT 99 TTL 1")))
    });
    assert!(client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 BLOCK 1")).is_nil());
    assert_eq!(client.ok(format!("SEM.CHECK {NAME} holder {token}")), 1);
}

/// Waits until the voters have had their say on the promotion.
#[track_caller]
fn assert_serves_a_grace_period(successor: &Server) {
    let mut client = successor.connect();
    wait_until("its voters back it", || client.info_int("semaphore_voters_backing") >= 2);
    let until = client.now_ms() + 1000;
    wait_for_clock(&mut client, until);
    assert_in_grace(&mut client, "promotion");
}

fn await_standby(replica: &Server) {
    let mut client = replica.connect();
    wait_until("it is a standby", || client.info_int("semaphore_has_every_lease") == 1);
}

fn under_sentinels(replicas: usize) -> (Sentinels, i64) {
    let set = Sentinels::launch_sized(&Launch::shimmed(&CONFIG), replicas, 3, 2);
    let token = hold_briefly(&mut set.nodes[0].connect());
    set.nodes[1..].iter().for_each(await_standby);
    (set, token)
}

#[test]
fn a_lone_server_without_persistence_keeps_its_leases_and_grants_at_once() {
    let mut server = Server::with(&CONFIG);
    let token = hold_briefly(&mut server.connect());
    for _ in 0..3 {
        assert_no_grace(&mut crash(&mut server));
        assert_carries_on(&server, token);
    }
    assert_no_grace(&mut stop_and_start(&mut server, "NOSAVE"));
    assert_carries_on(&server, token);
}

#[test]
fn it_can_be_turned_on_and_off_while_the_server_runs() {
    let mut server = Server::with(&[LONG_GRACE]);
    let mut client = server.connect();
    let token = hold_briefly(&mut client);
    client.ok("CONFIG SET semaphore.confirm ALL");
    wait_until("the journal has it", || client.info_int("semaphore_has_every_lease") == 1);
    let mut client = crash(&mut server);
    assert_carries_on(&server, token);

    assert_eq!(client.ok("CONFIG GET semaphore.confirm")["semaphore.confirm"], "long");
    wait_until("it stops confirming", || client.info("semaphore_confirms_all") == "0");
    assert_in_grace(&mut crash(&mut server), "restart");
}

#[test]
fn under_sentinel_a_crash_needs_no_grace_period() {
    let (mut set, token) = under_sentinels(1);
    set.nodes[0].kill();
    assert_carries_on(&set.nodes[set.successor_of(0)], token);
}

#[test]
fn under_sentinel_a_partition_needs_none_and_the_old_primary_answers_nothing() {
    let (set, token) = under_sentinels(2);
    let mut stale = set.nodes[0].connect();
    let _cut = Partition::around(&[set.nodes[0].port()], set.servers());
    let refusal = stale.call(format!("SEM.ACQUIRE {NAME}:stale LIMIT 1 TTL 1000"));
    assert!(matches!(refusal.code(), Some("TRYAGAIN" | "SEMGRACE")), "{refusal:?}");
    assert_carries_on(&set.nodes[set.successor_of(0)], token);
}

#[test]
fn under_sentinel_a_replica_that_was_frozen_and_dropped_serves_a_grace_period() {
    let (mut set, _) = under_sentinels(1);
    let mut client = set.nodes[0].connect();
    set.nodes[1].freeze();
    wait_until("a lease is answered without it", || {
        is_granted(client.call("SEM.ACQUIRE missed LIMIT 9"))
    });
    set.nodes[0].kill();
    set.nodes[1].thaw();
    assert_serves_a_grace_period(&set.nodes[set.successor_of(0)]);
}

#[test]
fn a_replica_stays_a_standby_when_its_primary_stops_cleanly() {
    let (mut set, _) = under_sentinels(1);
    set.sentinels.iter().for_each(|it| {
        drop(
            it.connect()
                .ok(format!("SENTINEL SET {} down-after-milliseconds 60000", Sentinels::SERVICE)),
        )
    });
    set.nodes[0].shut_down("NOSAVE");
    let mut replica = set.nodes[1].connect();
    wait_until("its link is down", || replica.info("master_link_status") == "down");
    let until = replica.now_ms() + 300;
    wait_for_clock(&mut replica, until);
    assert_eq!(replica.info_int("semaphore_has_every_lease"), 1);
}

#[test]
fn the_successor_of_a_primary_that_stopped_confirming_serves_a_grace_period() {
    let (mut set, _) = under_sentinels(1);
    let mut client = set.nodes[0].connect();
    client.ok("CONFIG SET semaphore.confirm long");
    wait_until("it stops confirming", || client.info("semaphore_confirms_all") == "0");
    set.nodes[0].kill();
    assert_serves_a_grace_period(&set.nodes[set.successor_of(0)]);
}

#[test]
fn in_a_cluster_a_crash_needs_no_grace_period() {
    let mut cluster = Cluster::start(&CONFIG);
    let primary = cluster.primary_of(NAME);
    let token = hold_briefly(&mut cluster.nodes[primary].connect());
    await_standby(&cluster.nodes[primary + 3]);
    cluster.nodes[primary].kill();
    assert_carries_on(&cluster.nodes[primary + 3], token);
}

#[test]
fn in_a_cluster_the_other_primaries_know_of_a_replica_that_was_dropped() {
    let mut cluster = Cluster::launch(&Launch::shimmed(&CONFIG));
    let primary = cluster.primary_of(NAME);
    let replica = primary + 3;
    await_standby(&cluster.nodes[replica]);
    let mut client = cluster.nodes[primary].connect();
    cut_replication(&mut client);
    let cut = Partition::around(&[cluster.nodes[replica].port()], &cluster.nodes);
    wait_until("a lease is answered without it", || {
        is_granted(client.call(format!("SEM.ACQUIRE {NAME} LIMIT 9")))
    });
    cut.heal();
    cluster.nodes[primary].kill();
    wait_for_role(&cluster.nodes[replica], "master");
    assert_serves_a_grace_period(&cluster.nodes[replica]);
}

#[test]
fn a_server_whose_role_command_was_renamed_still_hears_its_replica() {
    let (primary, _replica) = pair(&[ALL, "rename-command ROLE \"\""]);
    let mut client = primary.connect();
    hold_briefly(&mut client);
    assert_eq!(client.info_int("semaphore_replicas_in_sync"), 1);
}
