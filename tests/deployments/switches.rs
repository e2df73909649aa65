//! Planned switches of the primary, and slots that leave a node during its grace period.

use rustix::process::Signal;
use testbed::{Cluster, Launch, Sentinels, Server, wait_until};

use crate::resharding::Move;
use crate::support::*;

pub fn fail_over(old: &Server, new: &Server, options: &str) {
    old.connect().ok(format!("FAILOVER TO 127.0.0.1 {} {options}", new.port()));
    wait_for_role(new, "master");
    let mut old = old.connect();
    wait_until("the switch is over", || old.info("master_failover_state") == "no-failover");
}

#[test]
fn failover_there_and_back_has_no_grace_period() {
    let (first, second) = pair(&[LONG_GRACE]);
    let token = persist(&mut first.connect());
    fail_over(&first, &second, "");
    first.wait_in_sync(&second);
    fail_over(&second, &first, "");
    assert_persists(&mut first.connect(), token);
    assert!(![&first, &second].iter().any(|server| server.log().contains("after a promotion")));
}

#[test]
fn what_was_left_of_the_old_primarys_grace_period_still_runs() {
    let (mut old, new) = pair(&[LONG_GRACE]);
    hold(&mut old.connect(), "holder");
    crash(&mut old);
    wait_until("the replica is back", || old.connect().info_int("connected_slaves") == 1);
    new.wait_in_sync(&old);
    let left = assert_in_grace(&mut old.connect(), "restart");
    fail_over(&old, &new, "");
    assert!(
        (LONG / 2..=left + 1000).contains(&assert_in_grace(&mut new.connect(), "planned switch"))
    );
}

#[test]
fn a_forced_failover_that_lost_writes_has_the_whole_grace_period() {
    let (old, new) = pair(&[LONG_GRACE]);
    new.connect().ok(format!("CLIENT PAUSE {LONG} WRITE"));
    let mut client = old.connect();
    hold(&mut client, "holder");
    client.ok(format!("FAILOVER TO 127.0.0.1 {} FORCE TIMEOUT 50", new.port()));
    wait_for_role(&new, "master");
    let mut client = new.connect();
    client.ok("CLIENT UNPAUSE");
    assert_in_grace(&mut client, "promotion");
}

#[test]
fn an_old_primary_that_cannot_speak_of_its_grace_period_gives_no_proof() {
    let (old, new) = (Launch::bare(&[]).start(), Server::with(&[LONG_GRACE]));
    new.follow(&old);
    fail_over(&old, &new, "");
    assert_in_grace(&mut new.connect(), "promotion");
}

#[test]
fn in_a_cluster_a_grace_period_goes_with_a_slot_and_through_a_planned_switch() {
    let mut cluster = Cluster::start(&[LONG_GRACE, LONG_NODE_TIMEOUT]);
    let from = cluster.primary_of(NAME);
    let (to, bystander) = ((from + 1) % 3, (from + 2) % 3);
    let token = persist(&mut cluster.nodes[from].connect());
    crash(&mut cluster.nodes[from]);
    assert_eq!(cluster.primary_of(NAME), from);
    cluster.nodes[from + 3].wait_in_sync(&cluster.nodes[from]);

    let mut moving = Move::begin(&cluster, from, to);
    ["", ":owners", ":fencing"].into_iter().for_each(|suffix| moving.carry(suffix));
    moving.finish();
    let mut target = cluster.nodes[to].connect();
    assert_in_grace(&mut target, "the move of a slot");
    let own =
        (0..).map(|tag| format!("{{{tag}}}")).find(|name| cluster.primary_of(name) == to).unwrap();
    assert_eq!(target.ok(format!("SEM.ACQUIRE {own} LIMIT 1 BLOCK 0"))["used"], 1);
    wait_for_reason(&mut cluster.nodes[bystander].connect(), "none");
    wait_until("the lease is adopted", || target.info_int("semaphore_long_leases") == 1);
    target.ok("SEM.ENDGRACE");
    assert_persists(&mut target, token);

    let mut heir = cluster.nodes[from + 3].connect();
    heir.ok("CLUSTER FAILOVER");
    wait_for_role(&cluster.nodes[from], "slave");
    wait_until("the switch is proven", || {
        cluster.nodes[from + 3].log().contains("after a promotion")
            && heir.info("semaphore_grace_reason") != "promotion"
    });
    assert!(heir.info_int("semaphore_grace_ms") > LONG / 2);
    assert_eq!(heir.call("MODULE UNLOAD semaphore").code(), Some("ERR"));
}

#[test]
fn a_clean_stop_of_any_kind_hands_over_to_the_replica() {
    // A write that is not yet acknowledged makes the server pause its clients before it stops.
    for (is_signal, has_just_written) in
        [(true, true), (true, false), (false, true), (false, false)]
    {
        let (mut old, new) = pair(&[LONG_GRACE]);
        let mut client = old.connect();
        let token = persist(&mut client);
        client.pipeline(if has_just_written { ["SET last write"] } else { ["WAIT 1 0"] });
        if is_signal {
            old.signal(Signal::TERM);
        } else {
            client.send("SHUTDOWN");
        }
        assert!(old.wait_exit().success());
        let mut client = new.connect();
        wait_until("the link drops", || client.info("master_link_status") == "down");
        client.ok("REPLICAOF NO ONE");
        assert_no_grace(&mut client);
        assert_persists(&mut client, token);
    }
}

#[test]
fn a_primary_that_returns_from_a_clean_stop_waits_for_the_replicas_that_have_its_proof() {
    let (mut old, new) = pair(&[LONG_GRACE, "save 3600 1"]);
    hold(&mut old.connect(), "holder");
    old.shut_down("");
    new.freeze();
    old.restart();
    let mut client = old.connect();
    assert_eq!(client.info("semaphore_waiting_for"), "replicas_after_stop");
    assert_in_grace(&mut client, "proof");
    new.thaw();
    wait_for_reason(&mut client, "none");
    assert!(client.ok(format!("SEM.REFRESH {NAME} holder")).int() > 0);

    // The replica has followed since, so the proof is spent.
    old.kill();
    let mut client = new.connect();
    client.ok("REPLICAOF NO ONE");
    assert_in_grace(&mut client, "promotion");
}

#[test]
fn under_sentinel_and_in_a_cluster_the_failover_after_a_clean_stop_needs_no_operator() {
    let mut set = Sentinels::start(&[LONG_GRACE, NOT_ELIGIBLE]);
    hold_under_voters(&set.nodes[0], 3);
    set.nodes[0].shut_down("");
    set.nodes[1].connect().ok("CONFIG SET replica-priority 1");
    let under_sentinel = &set.nodes[set.successor_of(0)];

    let mut cluster = Cluster::start(&[LONG_GRACE]);
    let home = cluster.primary_of(NAME);
    hold_under_voters(&cluster.nodes[home], 3);
    cluster.nodes[home].shut_down("");
    for successor in [under_sentinel, &cluster.nodes[cluster.primary_of(NAME)]] {
        let mut client = successor.connect();
        wait_for_reason(&mut client, "none");
        assert!(client.ok(format!("SEM.REFRESH {NAME} holder")).int() > 0);
    }
}

#[needs::server("Valkey 9")]
#[test]
fn valkeys_coordinated_failover_has_no_grace_period() {
    let set = Sentinels::start(&[LONG_GRACE]);
    hold_under_voters(&set.nodes[0], 3);
    let mut sentinel = set.sentinels[0].connect();
    wait_until("Sentinel finds a replica", || {
        sentinel.call(format!("SENTINEL FAILOVER {} COORDINATED", Sentinels::SERVICE)) == "OK"
    });
    let successor = &set.nodes[set.successor_of(0)];
    assert_eq!(hold_under_voters(successor, 3).info_int("semaphore_grace_ms"), 0);
}
