//! Talks to one server. Sentinel closes a node's connections when it changes the node's role, so
//! each call has its own, and is repeated if that breaks.

use redis::InfoDict;
use testbed::{Connection, Reply, Server, wait_for};

/// Repeats the commands until the last one succeeds, and gives its reply.
#[track_caller]
pub fn call_all_until_ok(server: &Server, lines: &[&str]) -> Reply {
    wait_for(&format!("port {} accepts {lines:?}", server.port()), || {
        let mut connection = Connection::open(server.port()).ok()?;
        let last = lines.iter().map(|line| connection.try_call(line)).reduce(Result::and)?;
        last.ok().filter(|reply| reply.code().is_none())
    })
}

#[track_caller]
pub fn call_until_ok(server: &Server, line: &str) -> Reply {
    call_all_until_ok(server, &[line])
}

pub fn info(server: &Server) -> InfoDict {
    InfoDict::new(&call_until_ok(server, "INFO replication semaphore").text())
}

fn has(info: &InfoDict, field: &str, part: &str) -> bool {
    info.get::<String>(field).is_some_and(|value| value.contains(part))
}

pub fn accepts(server: &Server, line: &str) -> bool {
    let reply = Connection::open(server.port()).and_then(|mut server| server.try_call(line));
    reply.is_ok_and(|reply| reply.code().is_none())
}

pub fn is_primary(server: &Server) -> bool {
    has(&info(server), "role", "master")
}

/// Whether it has had a notice from its primary's present run, without which no switch is a handover.
pub fn has_notice(replica: &Server) -> bool {
    let stream = info(replica).get::<String>("master_replid").unwrap_or_default();
    let link = call_until_ok(replica, "CLIENT LIST TYPE master").text();
    link.contains(&format!("name=semaphore:{stream}:"))
}

pub fn is_in_sync(replica: &Server) -> bool {
    has(&info(replica), "master_link_status", "up")
}

pub fn is_primary_or_standby(server: &Server) -> bool {
    let info = info(server);
    has(&info, "role", "master") || has(&info, "semaphore_has_every_lease", "1")
}

pub fn is_granting(server: &Server) -> bool {
    grants(&info(server))
}

pub fn has_online(primary: &Server, replicas: usize) -> bool {
    are_online(&info(primary), replicas)
}

pub fn is_settled(server: &Server, replicas: usize) -> bool {
    let info = info(server);
    has(&info, "master_link_status", "up") || grants(&info) && are_online(&info, replicas)
}

fn grants(info: &InfoDict) -> bool {
    has(info, "role", "master") && info.get("semaphore_grace_ms") == Some(0)
}

fn are_online(info: &InfoDict, replicas: usize) -> bool {
    (0..replicas).all(|index| has(info, &format!("slave{index}"), "state=online"))
}

/// The last token that this replica knows of, or 0.
pub fn last_token(replica: &Server, name: &str) -> i64 {
    let token = call_all_until_ok(replica, &["READONLY", &format!("GET {name}:fencing")]);
    if token.is_nil() { 0 } else { token.int() }
}
