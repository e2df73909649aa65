//! A primary that is cut off or replaced stops by itself, and one that only loses replicas goes on.

use testbed::{Cluster, Connection, Launch, Partition, Sentinels, Server, wait_until};

use crate::support::*;

/// For a primary that has just lost its role, or its proof of it.
#[track_caller]
fn assert_stops(client: &mut Connection) {
    let long = client.call(format!("SEM.ACQUIRE {NAME} LIMIT 9 OWNER long PERSIST"));
    assert!(matches!(long.code(), Some("TRYAGAIN" | "SEMGRACE")), "{long:?}");
    wait_for_reason(client, "role_in_doubt");
    assert_in_grace(client, "proof that it is still the primary");
    assert_eq!(client.call(format!("SEM.CHECK {NAME} holder 1")).code(), Some("TRYAGAIN"));
    assert_eq!(client.call(format!("SEM.REFRESH {NAME} holder")).code(), Some("TRYAGAIN"));
}

/// For a primary whose replicas have just died. It lasts longer than the primary's lease does.
#[track_caller]
fn assert_goes_on(client: &mut Connection) {
    let until = client.now_ms() + 6000;
    wait_until("a long lease is granted", || {
        client.call(format!("SEM.ACQUIRE {NAME} LIMIT 9 OWNER long PERSIST")).code().is_none()
    });
    wait_until("the time has passed", || {
        client.ok(format!("SEM.REFRESH {NAME} holder")).int() - 30_000 > until
    });
}

#[test]
fn a_primary_that_is_cut_off_from_its_sentinels_stops_until_it_hears_them_again() {
    let set = Sentinels::launch(&Launch::shimmed(&[NOT_ELIGIBLE]));
    let mut client = hold_under_voters(&set.nodes[0], 3);
    let cut = Partition::around(
        &[set.nodes[0].port(), set.nodes[2].port(), set.sentinels[0].port()],
        set.servers(),
    );
    assert_stops(&mut client);
    cut.heal();
    wait_for_reason(&mut client, "none");
    assert_eq!(status(&mut client)["holders"], 1);
}

#[test]
fn a_primary_that_sentinel_failover_replaces_answers_no_long_lease() {
    let set = Sentinels::start(&[NOT_ELIGIBLE]);
    let mut client = hold_under_voters(&set.nodes[0], 3);
    set.nodes[1].connect().ok("CONFIG SET replica-priority 1");
    let mut sentinel = set.sentinels[0].connect();
    wait_until("Sentinel finds a replica", || {
        sentinel.call(format!("SENTINEL FAILOVER {}", Sentinels::SERVICE)) == "OK"
    });
    wait_until("it is promoted", || set.nodes[1].log().contains("after a promotion"));
    // Sentinel's REPLICAOF may come first, and it closes the connections along with it.
    let long = client.try_call(format!("SEM.ACQUIRE {NAME} LIMIT 9 OWNER long PERSIST"));
    assert!(long.as_ref().ok().is_none_or(|reply| reply.code().is_some()), "{long:?}");
    wait_until("it stops", || set.nodes[0].log().contains("no grants and no refreshes"));
}

#[test]
fn a_primary_that_comes_back_after_it_was_replaced_grants_nothing_though_it_stopped_cleanly() {
    let mut set = Sentinels::start(&[NOT_ELIGIBLE, "save 3600 1"]);
    hold_under_voters(&set.nodes[0], 3);
    set.nodes[0].shut_down("");
    set.nodes[1].connect().ok("CONFIG SET replica-priority 1");
    assert_eq!(set.successor_of(0), 1);
    set.nodes[0].restart();
    for call in [format!("SEM.ACQUIRE {NAME} LIMIT 9"), format!("SEM.REFRESH {NAME} holder")] {
        let reply = set.nodes[0].connect().try_call(call);
        assert!(reply.as_ref().ok().is_none_or(|reply| reply.code().is_some()), "{reply:?}");
    }
}

#[test]
fn under_sentinel_it_goes_on_without_its_replicas_and_one_sentinel() {
    let mut set = Sentinels::start(&[NOT_ELIGIBLE]);
    let mut client = hold_under_voters(&set.nodes[0], 3);
    set.nodes[1].kill();
    set.nodes[2].freeze();
    set.sentinels[0].kill();
    assert_goes_on(&mut client);
}

#[test]
fn endgrace_lets_a_primary_go_on_whose_sentinels_and_replicas_were_all_taken_away() {
    let mut set = Sentinels::start(&[NOT_ELIGIBLE]);
    let mut client = hold_under_voters(&set.nodes[0], 3);
    set.sentinels.iter_mut().chain(&mut set.nodes[1..]).for_each(Server::kill);
    wait_for_reason(&mut client, "role_in_doubt");
    assert_eq!(client.ok("SEM.ENDGRACE"), 1);
    assert_goes_on(&mut client);
}

#[test]
fn in_a_cluster_it_stops_long_before_the_node_timeout_but_goes_on_without_its_replica() {
    let mut cluster = Cluster::launch(&Launch::shimmed(&["cluster-node-timeout 60000"]));
    let home = cluster.primary_of(NAME);
    let mut client = hold_under_voters(&cluster.nodes[home], 3);
    let cut = Partition::around(&[cluster.nodes[home].port()], &cluster.nodes);
    assert_stops(&mut client);
    cut.heal();
    wait_for_reason(&mut client, "none");
    client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 9 OWNER holder BLOCK 0"));
    cluster.nodes[home + 3].kill();
    assert_goes_on(&mut client);
}
