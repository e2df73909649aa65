//! A day's quota through crashes, switches and failovers.

use testbed::{Connection, Server, wait_until};

use crate::support::*;
use crate::switches::fail_over;

const LIMIT: i64 = 1_000;
const CALL: &str = "SEM.ACQUIRE {jobs} LIMIT 1000 WINDOW 86400000 GROUP g GROUPLIMIT 900 BLOCK 0";
const SPENT: i64 = 333;

fn spend(client: &mut Connection, calls: i64) {
    (0..calls).for_each(|_| assert!(!client.ok(CALL).is_nil()));
}

/// The name's count and the group's.
fn counts(client: &mut Connection) -> [i64; 2] {
    let status = client.ok(format!("SEM.STATUS {NAME} GROUP g"));
    ["used", "group_used"].map(|field| status[field].int())
}

#[track_caller]
fn assert_costs_at_most_a_tenth(client: &mut Connection, spent: i64) {
    let counts = counts(client);
    assert!(counts.iter().all(|it| (spent..=spent + LIMIT / 10).contains(it)), "{counts:?}");
}

#[test]
fn it_survives_crashes_without_persistence() {
    let mut server = Server::with(&[LONG_GRACE]);
    spend(&mut server.connect(), SPENT);
    for _ in 0..2 {
        assert_costs_at_most_a_tenth(&mut crash(&mut server), SPENT);
    }
}

#[test]
fn a_clean_stop_costs_nothing() {
    let mut server = Server::with(&[LONG_GRACE]);
    spend(&mut server.connect(), SPENT);
    let mut client = stop_and_start(&mut server, "SAVE");
    spend(&mut client, 1);
    assert_eq!(counts(&mut client), [SPENT + 1; 2]);
}

#[test]
fn a_planned_switch_costs_nothing_and_the_successor_keeps_it_through_a_crash() {
    let (old, mut new) = pair(&[LONG_GRACE]);
    spend(&mut old.connect(), SPENT);
    let journal_bytes = |server: &Server| -> u64 {
        files_ending_in("marker", server.dir()).iter().map(|it| it.metadata().unwrap().len()).sum()
    };
    let before = journal_bytes(&new);
    fail_over(&old, &new, "");
    assert_eq!(counts(&mut new.connect()), [SPENT; 2]);
    wait_until("its journal has both windows", || journal_bytes(&new) > before + 120);
    drop(old);
    assert_costs_at_most_a_tenth(&mut crash(&mut new), SPENT);
}

#[test]
fn a_promoted_replica_counts_the_calls_that_never_reached_it() {
    let (primary, replica) = pair(&[LONG_GRACE]);
    let mut client = primary.connect();
    spend(&mut client, SPENT);
    replica.wait_in_sync(&primary);
    cut_replication(&mut client);
    spend(&mut client, 20);
    drop(primary);
    let mut client = replica.connect();
    client.ok("REPLICAOF NO ONE");
    assert_costs_at_most_a_tenth(&mut client, SPENT + 20);
}

#[test]
fn a_stop_that_saves_nothing_while_a_short_window_counts_is_followed_by_a_grace_period() {
    let mut server = Server::with(&[LONG_GRACE]);
    server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 WINDOW 60000"));
    assert_in_grace(&mut stop_and_start(&mut server, "NOSAVE"), "restart");
}
