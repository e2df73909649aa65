//! Sentinel and Cluster, by URL.

use std::collections::HashSet;

use testbed::{Cluster, Sentinels, wait_until};

use crate::support::*;

#[test]
fn a_job_and_its_waiter_ride_out_a_sentinel_failover() {
    let mut group = Sentinels::start(&["semaphore.failover-grace 1000"]);
    let url = format!("{}?sentinel={}", group.sentinels[0].url(), Sentinels::SERVICE);
    let mut job = running(&url, "--ttl 10m", UNTIL_TOLD);
    let mut next = run(&url, "", "echo ran");
    wait_for_waiters(&group.nodes[0], 1);
    group.nodes[1..].iter().for_each(|replica| replica.catch_up(&group.nodes[0]));
    group.nodes[0].kill();
    wait_for_waiters(&group.nodes[group.successor_of(0)], 1);
    assert!(output(&url, &format!("status {NAME}")).contains("1 of 1 in use, 1 waiting"));
    job.let_finish().succeeds();
    assert_eq!(next.succeeds(), "ran\n");
}

#[test]
fn a_job_rides_out_a_failover_that_the_sentinels_did_not_order() {
    let group = Sentinels::start(&["semaphore.failover-grace 1000"]);
    let url = format!("{}?sentinel={}", group.sentinels[0].url(), Sentinels::SERVICE);
    let mut job = running(&url, "--ttl 8s", UNTIL_TOLD);
    let mut next = run(&url, "", "echo ran");
    wait_for_waiters(&group.nodes[0], 1);
    group.nodes[0].connect().ok(format!("FAILOVER TO 127.0.0.1 {}", group.nodes[1].port()));
    wait_for_waiters(&group.nodes[1], 1);
    outlast_the_lease(&group.nodes[1]);
    job.let_finish().succeeds();
    assert_eq!(next.succeeds(), "ran\n");
}

#[test]
fn any_node_leads_to_the_whole_cluster() {
    let cluster = Cluster::start(&[]);
    let (url, names) = (cluster.nodes[4].url(), ["{a}", "{b}", "{c}"]);
    assert_eq!(HashSet::from(names.map(|name| cluster.primary_of(name))).len(), 3);
    for name in names {
        output(&url, &format!("run {name} --hold-at-least 10m -- true"));
    }
    let table = output(&url, "list");
    assert_eq!(Vec::from_iter(table.lines().skip(1).map(|row| &row[..3])), names);
    Process::start(&mut sem(&url, "run plain -- true")).fails(70, "{plain}");
}

#[test]
fn a_cron_job_runs_once_if_the_primary_dies_during_it() {
    const CRON: &str = "--no-wait --hold-at-least 5m";
    let mut group = Sentinels::start(&["semaphore.default-ttl 1000"]);
    let url = format!("{}?sentinel={}", group.sentinels[0].url(), Sentinels::SERVICE);
    let mut job = running(&url, "--timeout 1m --hold-at-least 5m", UNTIL_TOLD);
    group.nodes[0].kill();
    let successor = &group.nodes[group.successor_of(0)];
    wait_until("the grace period is over", || status(successor)["grace"] == 0);
    run(&url, CRON, "echo ran").fails(75, "busy");
    job.let_finish().succeeds();
    run(&url, CRON, "echo ran").fails(75, "busy");
}
