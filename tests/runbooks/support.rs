//! What the topics share.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use testbed::{Cluster, Launch, Sentinels, Server, TIMEOUT, paths, wait_until};

/// The `redis-sem` under test.
pub fn program() -> PathBuf {
    env!("CARGO_BIN_EXE_redis-sem").into()
}

/// A script that stops at its first failure, and has this `redis-sem` and the server's `redis-cli`.
pub fn bash(script: &str, redis_sem: &Path) -> Command {
    let ours = [redis_sem, &paths::cli()].map(|program| program.parent().unwrap().to_owned());
    let path = env::var_os("PATH").unwrap();
    let mut command = Command::new("timeout");
    command.args([&(3 * TIMEOUT).as_secs().to_string(), "bash", "-ec", script]);
    command.env("PATH", env::join_paths(ours.into_iter().chain(env::split_paths(&path))).unwrap());
    command
}

/// What a command printed, which must succeed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {}\n{text}", output.status);
    text
}

/// What `redis-sem` printed for these arguments, which must succeed.
#[track_caller]
pub fn sem(url: &str, line: &str) -> String {
    output(Command::new(program()).env("REDIS_URL", url).args(line.split(' ')))
}

/// A server as in production, which other machines seem able to reach.
pub fn production(config: &[&str]) -> Launch {
    Launch { seems_reachable: true, ..Launch::with_module(config) }
}

/// Ends the grace period of a first start.
pub fn open<'a>(nodes: impl IntoIterator<Item = &'a Server>) {
    nodes.into_iter().for_each(|node| drop(node.connect().ok("SEM.ENDGRACE")));
}

/// After this, a step that `redis-sem ready` sees through has had no grace period.
pub const ENDLESS_GRACE: &str = "CONFIG SET semaphore.failover-grace 600000";

/// The harness's short failure-detection times would take a busy machine for a failed server.
pub const NODE_TIMEOUT: &str = "cluster-node-timeout 11000";

pub fn cluster(node: &Launch) -> Cluster {
    let mut node = node.clone();
    node.config.push(NODE_TIMEOUT.into());
    let cluster = Cluster::launch(&node);
    open(&cluster.nodes);
    cluster
}

/// Sentinels with the settings of the manual, and their URL.
pub fn sentinels(node: &Launch) -> (Sentinels, String) {
    let group = Sentinels::launch(node);
    let advice = crate::manual::blocks("operating/servers.md", "Sentinel", "conf").concat();
    let (service, down_after) = (Sentinels::SERVICE, advice.split_whitespace().last().unwrap());
    for sentinel in &group.sentinels {
        let timeouts = format!("down-after-milliseconds {down_after} failover-timeout 180000");
        sentinel.connect().ok(format!("SENTINEL SET {service} {timeouts}"));
    }
    open(&group.nodes);
    let others =
        group.sentinels[1..].iter().map(|other| format!("&node=127.0.0.1:{}", other.port()));
    let url =
        format!("{}?sentinel={service}{}", group.sentinels[0].url(), String::from_iter(others));
    (group, url)
}

/// Fails if the node is in a grace period, but waits while its role as primary is unconfirmed.
#[track_caller]
pub fn assert_grants(node: &Server) {
    let mut client = node.connect();
    wait_until("the node is sure of its role", || {
        let reason = client.info("semaphore_grace_reason");
        // The proof of a planned switch follows the promotion by a moment.
        let is_brief = reason == "promotion" && client.info_int("semaphore_grace_ms") > 15_000;
        assert!(reason == "none" || reason == "role_in_doubt" || is_brief, "{reason}");
        reason == "none"
    });
}
