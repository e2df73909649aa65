use itertools::Itertools;
use testbed::{Reply, Sentinels, Server};

use super::node::insist;

pub fn start(config: &[&str]) -> Sentinels {
    let group = Sentinels::start(config);
    for sentinel in &group.sentinels {
        // Or each old primary would take 10 to 20 s to be made a replica, and a TILT 30 s to end.
        insist(sentinel, "SENTINEL DEBUG info-period 500 publish-period 500 tilt-period 3000");
    }
    group
}

/// Whether the Sentinels name one primary, have no failover under way, and could start one.
pub fn all_agree(group: &Sentinels) -> bool {
    group.sentinels.iter().map(healthy_primary).all_equal_value().is_ok_and(|port| port.is_some())
}

fn healthy_primary(sentinel: &Server) -> Option<i64> {
    let about = |topic| insist(sentinel, &format!("SENTINEL {topic} {}", Sentinels::SERVICE));
    let (primary, replicas) = (about("MASTER"), about("REPLICAS"));
    let follows = |replica: &Reply| {
        replica["flags"] == "slave"
            && replica["master-link-status"] == "ok"
            && replica["master-port"] == primary["port"]
    };
    (primary["flags"] == "master" && replicas.list().iter().all(follows))
        .then(|| primary["port"].int())
}
