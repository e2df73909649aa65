use std::fs;
use std::thread;
use std::time::Duration;

use itertools::Itertools;
use testbed::{Reply, Sentinels, Server};

use super::node::{call_until_ok, info};
use super::poll;

/// Hellos that come more often than this prove nothing to a primary.
const SHORTEST_PROVING_PERIOD: Duration = Duration::from_millis(400);

pub fn set_periods(sentinel: &Server, hello: Duration) {
    let hello_ms = hello.as_millis();
    // With the default periods, each old primary would take 10 s more to be made a replica, and a
    // TILT 30 s to end.
    let periods = format!("info-period 1000 publish-period {hello_ms} tilt-period 3000");
    call_until_ok(sentinel, &format!("SENTINEL DEBUG {periods}"));
}

/// Nothing is promised until the Sentinels have greeted the primary, and `SEM.ENDGRACE` would drop
/// those that haven't from its voters. A lone Sentinel is ready well before its first hello.
pub fn await_hellos(group: &Sentinels, hello: Duration) {
    if hello < SHORTEST_PROVING_PERIOD {
        return thread::sleep(SHORTEST_PROVING_PERIOD * 2);
    }
    poll("every Sentinel backs the primary", || {
        info(&group.nodes[0]).get("semaphore_voters_backing") == Some(group.sentinels.len())
    });
}

pub fn restart_with_new_id(sentinel: &mut Server, hello: Duration) {
    sentinel.kill();
    let path = sentinel.dir().join("redis.conf");
    let config = fs::read_to_string(&path).unwrap();
    let kept = config.lines().filter(|line| !line.starts_with("sentinel myid")).join("\n");
    fs::write(path, kept).unwrap();
    sentinel.restart();
    set_periods(sentinel, hello);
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
