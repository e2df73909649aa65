use std::time::Duration;

use itertools::Itertools;
use testbed::{Launch, Reply, Sentinels, Server};

use super::node::call_until_ok;

pub fn start(node: &Launch, hello: Duration) -> Sentinels {
    let group = Sentinels::launch(node);
    let hello_ms = hello.as_millis();
    // With the default periods, each old primary would take 10 s more to be made a replica, and a
    // TILT 30 s to end.
    let periods = format!("info-period 1000 publish-period {hello_ms} tilt-period 3000");
    for sentinel in &group.sentinels {
        call_until_ok(sentinel, &format!("SENTINEL DEBUG {periods}"));
    }
    group
}

/// Whether the Sentinels name one primary, have no failover under way, and could start one.
pub fn all_agree(group: &Sentinels) -> bool {
    group.sentinels.iter().map(healthy_primary).all_equal_value().is_ok_and(|port| port.is_some())
}

fn healthy_primary(sentinel: &Server) -> Option<i64> {
    let about =
        |topic| call_until_ok(sentinel, &format!("SENTINEL {topic} {}", Sentinels::SERVICE));
    let (primary, replicas) = (about("MASTER"), about("REPLICAS"));
    let follows = |replica: &Reply| {
        replica["flags"] == "slave"
            && replica["master-link-status"] == "ok"
            && replica["master-port"] == primary["port"]
    };
    (primary["flags"] == "master" && replicas.list().iter().all(follows))
        .then(|| primary["port"].int())
}
