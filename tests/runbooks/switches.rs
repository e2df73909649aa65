//! Planned switches of the primary.

use testbed::Proxy;

use crate::load::{Load, TAGS};
use crate::manual::Step;
use crate::support::*;

#[test]
fn without_sentinel_jobs_follow_the_address_to_the_new_primary() {
    let [mut old, new] = [(); 2].map(|()| production(&[]).start());
    open([&old]);
    new.follow(&old);
    let address = Proxy::to(old.port());
    let mut load =
        Load::start(&program(), &format!("redis://127.0.0.1:{}", address.port()), &TAGS[..1]);
    let [switch, check] = Step::all("Switch without Sentinel", &address.url());
    switch.run_at(&mut old);
    testbed::wait_until("it is a replica", || old.connect().info("role") == "slave");
    address.redirect(new.port());
    check.run_at(&mut old);
    assert_grants(&new);
    load.assert_flows();
    load.finish();
}

#[test]
fn under_sentinel_no_job_is_lost() {
    let (mut group, url) = sentinels(&production(&[]));
    let load = Load::start(&program(), &url, &TAGS[..1]);
    group.nodes.iter().for_each(|node| drop(node.connect().ok(ENDLESS_GRACE)));
    Step::new("Switch under Sentinel", &url).run_at(&mut group.nodes[0]);
    let new = group.successor_of(0);
    load.finish();
    assert_eq!(group.primary(), new);
}

#[test]
fn in_a_cluster_no_job_is_lost_or_turned_away() {
    let mut cluster = cluster(&production(&[]));
    let url = cluster.nodes[1].url();
    let mut load = Load::start(&program(), &url, &TAGS[..1]);
    cluster.nodes.iter().for_each(|node| drop(node.connect().ok(ENDLESS_GRACE)));
    Step::new("Switch in a cluster", &url).run_at(&mut cluster.nodes[3]);
    assert_grants(&cluster.nodes[3]);
    load.assert_flows();
    assert!(!load.turned_a_job_away());
    load.finish();
}
