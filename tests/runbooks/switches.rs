//! Planned switches of the primary.

use testbed::{Proxy, Sentinels};

use crate::load::{Load, TAGS};
use crate::manual::Step;
use crate::support::*;

/// Switches away from the node at `old`, and gives the new primary's index.
pub fn switch_under_sentinel(group: &mut Sentinels, old: usize) -> usize {
    Step::new("Switch under Sentinel")
        .node("SENTINEL", &group.sentinels[0])
        .set("SERVICE", Sentinels::SERVICE)
        .run_at(&mut group.nodes[old]);
    group.successor_of(old)
}

#[test]
fn without_sentinel_jobs_follow_the_address_to_the_new_primary() {
    let [old, new] = [(); 2].map(|()| production(&[]).start());
    open([&old]);
    new.follow(&old);
    let address = Proxy::to(old.port());
    let mut load =
        Load::start(&program(), &format!("redis://127.0.0.1:{}", address.port()), &TAGS[..1]);
    Step::new("Switch without Sentinel").node("PRIMARY", &old).node("REPLICA", &new).run();
    address.redirect(new.port());
    assert_grants(&new);
    load.assert_flows();
    load.finish();
}

#[test]
fn under_sentinel_no_job_is_lost() {
    let (mut group, url) = sentinels(&production(&[]));
    let load = Load::start(&program(), &url, &TAGS[..1]);
    let new = switch_under_sentinel(&mut group, 0);
    assert_ne!(group.nodes[new].connect().info("semaphore_grace_reason"), "promotion");
    assert_grants(&group.nodes[new]);
    load.finish();
    assert_eq!(group.primary(), new);
}

#[test]
fn in_a_cluster_no_job_is_lost_or_turned_away() {
    let cluster = cluster(&production(&[]));
    let mut load = Load::start(&program(), &cluster.nodes[1].url(), &TAGS[..1]);
    let (first, second) = (&cluster.nodes[0], &cluster.nodes[3]);
    Step::new("Switch in a cluster").node("PRIMARY", first).node("REPLICA", second).run();
    assert_grants(second);
    load.assert_flows();
    assert!(!load.turned_a_job_away());
    load.finish();
}
