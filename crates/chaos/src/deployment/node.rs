//! Talks to one server. Sentinel closes a node's connections when it changes the node's role, so
//! each call has its own, and is repeated if that breaks.

use redis::InfoDict;
use testbed::{Connection, Reply, Server, wait_for};

use crate::history::Micros;

/// Repeats the commands until the last one succeeds, and gives its reply.
#[track_caller]
pub fn insist_on_last(server: &Server, lines: &[&str]) -> Reply {
    wait_for(&format!("port {} accepts {lines:?}", server.port()), || {
        let mut connection = Connection::open(server.port()).ok()?;
        let last = lines.iter().map(|line| connection.try_call(line)).reduce(Result::and)?;
        last.ok().filter(|reply| reply.code().is_none())
    })
}

#[track_caller]
pub fn insist(server: &Server, line: &str) -> Reply {
    insist_on_last(server, &[line])
}

pub fn info(server: &Server) -> InfoDict {
    InfoDict::new(&insist(server, "INFO server replication semaphore").text())
}

fn has(info: &InfoDict, field: &str, part: &str) -> bool {
    info.get::<String>(field).is_some_and(|value| value.contains(part))
}

pub fn is_settled(server: &Server, replicas: usize) -> bool {
    let info = info(server);
    has(&info, "master_link_status", "up")
        || has(&info, "role", "master")
            && info.get("semaphore_grace_ms") == Some(0)
            && (0..replicas).all(|index| has(&info, &format!("slave{index}"), "state=online"))
}

/// If this former replica is a primary, since when. What is left of its grace period tells that to
/// the millisecond, however late we ask.
pub fn promoted_at(server: &Server, grace_ms: i64) -> Option<Micros> {
    let info = Some(info(server)).filter(|info| has(info, "role", "master"))?;
    let served_ms = (grace_ms - info.get::<i64>("semaphore_grace_ms")?).max(0);
    Some(info.get::<Micros>("server_time_usec")? - served_ms * 1000)
}

/// The last token that this replica knows of, or 0.
pub fn last_token(replica: &Server, name: &str) -> i64 {
    let token = insist_on_last(replica, &["READONLY", &format!("GET {name}:fencing")]);
    if token.is_nil() { 0 } else { token.int() }
}
