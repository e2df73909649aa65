//! `evict`, `drain`, `endgrace`, and pausing.

use testbed::{Cluster, Server};

use crate::support::*;

fn start(server: &Server, line: &str) -> Process {
    Process::start(&mut sem(&server.url(), line))
}

#[test]
fn evict_returns_once_the_holder_has_stopped() {
    let server = Server::start();
    let script = "trap 'echo stopping; read line; exit' TERM; echo $SEM_OWNER started; \
        while :; do sleep 0.02; done 2>/dev/null";
    let mut job = running(&server.url(), "--ttl 10m", script);
    let owner = job.stdout().split(' ').next().unwrap().to_owned();
    start(&server, &format!("evict {NAME} nobody")).fails(1, "doesn't hold");
    let mut without_timeout = start(&server, &format!("evict {NAME} {owner}"));
    job.wait_for_output("stopping");
    start(&server, &format!("evict {NAME} {owner} --timeout 0.5s")).fails(75, "still holds");
    assert_eq!(without_timeout.stdout(), "");
    job.let_finish().fails(76, "revoked");
    assert!(without_timeout.succeeds().contains("has left"));
}

#[test]
fn drain_lets_holders_finish_and_keeps_waiters_waiting() {
    let server = Server::start();
    output(&server.url(), &format!("limit {NAME} 1"));
    let mut job = running(&server.url(), "", UNTIL_TOLD);
    let mut next = run(&server.url(), "", "echo ran");
    wait_for_waiters(&server, 1);
    let mut drain = start(&server, &format!("drain {NAME}"));
    drain.wait_for_output("`limit NAME 1` resumes it");
    start(&server, &format!("drain {NAME} --timeout 0.5s")).fails(75, "still has 1 holder");
    assert!(!drain.stdout().contains("empty"));
    job.let_finish().succeeds();
    assert!(drain.succeeds().ends_with("{jobs}: empty\n"));
    assert_eq!(status(&server)["waiters"], 1);
    output(&server.url(), &format!("limit {NAME} 1"));
    assert_eq!(next.succeeds(), "ran\n");
}

#[test]
fn drain_fails_if_someone_resumes() {
    let server = Server::start();
    occupy(&server);
    let mut drain = start(&server, &format!("drain {NAME}"));
    drain.wait_for_output("paused");
    output(&server.url(), &format!("limit {NAME} none"));
    drain.fails(75, "no longer paused");
}

#[test]
fn drain_waits_out_the_holders_that_a_crash_has_hidden() {
    let mut server = Server::with(&["semaphore.failover-grace 600000"]);
    occupy(&server);
    server.kill();
    server.restart();
    start(&server, &format!("drain {NAME} --timeout 0.1s")).fails(75, "grace period");
    assert!(output(&server.url(), "endgrace").ends_with(": ended the grace period\n"));
    assert!(output(&server.url(), "endgrace").ends_with(": no grace period\n"));
    assert!(output(&server.url(), &format!("drain {NAME}")).ends_with("empty\n"));
}

#[test]
fn pausing_an_unknown_name_says_so() {
    let server = Server::start();
    for (line, name) in [("limit typo 0", "typo"), ("drain slip", "slip")] {
        start(&server, line).fails(0, &format!("{name} did not exist"));
        assert_eq!(server.connect().ok(format!("SEM.STATUS {name}"))["limit"], 0);
    }
    occupy(&server);
    output(&server.url(), &format!("limit {NAME} 0"));
    server.connect().ok("ACL SETUSER default -sem.status");
    output(&server.url(), "limit unseen 0");
}

#[test]
fn endgrace_reaches_every_primary_or_the_one_named() {
    let cluster = Cluster::start(&[]);
    let (url, address) = (cluster.nodes[3].url(), |node: usize| address(&cluster.nodes[node]));
    let all = output(&url, "endgrace");
    assert!(all.lines().count() == 3 && (0..3).all(|node| all.contains(&address(node))), "{all}");
    let one = output(&url, &format!("endgrace --node {}", address(1)));
    assert!(one.lines().count() == 1 && one.starts_with(&address(1)), "{one}");
    Process::start(&mut sem(&url, &format!("endgrace --node {}", address(4))))
        .fails(64, "not one of the primaries");
}
