//! Rates, pauses, weights, and the reason for a refusal.

use serde_json::json;
use testbed::Server;

use crate::support::*;

#[test]
fn a_rate_counts_each_start_and_a_refusal_says_when_to_retry() {
    let server = Server::start();
    let job = |options: &str| {
        run(&server.url(), &format!("--limit 3 --window 10m {options}"), "echo ran")
    };
    assert_eq!(job("--permits 2").succeeds(), "ran\n");
    output(&server.url(), &format!("acquire {NAME} --limit 3 --window 10m"));
    job("--no-wait").fails(75, "is busy: 3 of its 3 permits are in use; retry in ");
    assert_eq!((status(&server)["used"].int(), status(&server)["holders"].int()), (3, 0));
}

#[test]
fn a_command_that_cannot_be_run_costs_a_rate_nothing() {
    let server = Server::start();
    Process::start(&mut sem(&server.url(), &format!("run {NAME} --window 10m -- /nowhere")))
        .fails(127, "nowhere");
    assert_eq!(status(&server)["used"], 0);
}

#[test]
fn a_lease_beside_a_rate_is_kept_and_released() {
    let server = Server::start();
    let mut job = running(&server.url(), "--window 10m --and lease --ttl 3s", UNTIL_TOLD);
    let (mut observer, used) =
        (server.connect(), |name| server.connect().ok(format!("SEM.STATUS {name}"))["used"].int());
    let first_end = observer.now_ms() + 3000;
    testbed::wait_until("the lease's first TTL is over", || observer.now_ms() > first_end);
    assert_eq!([NAME, "lease"].map(used), [1, 1]);
    job.let_finish().succeeds();
    assert_eq!([NAME, "lease"].map(used), [1, 0]);
    Process::start(&mut sem(&server.url(), "acquire rate --window 1s --and lease"))
        .fails(64, "needs --ttl");
}

#[test]
fn a_pause_holds_jobs_up_until_it_is_ended() {
    let server = Server::start();
    let url = server.url();
    assert_eq!(output(&url, &format!("pause {NAME} 10m")), format!("{NAME}: paused for 10m\n"));
    assert!(json_of(&server, &format!("pause {NAME} 1s"))["paused"].as_i64() > Some(500_000));
    run(&url, "--no-wait", "true").fails(75, "it is paused; retry in");
    let mut job = run(&url, "", "echo ran");
    wait_for_waiters(&server, 1);
    let table = output(&url, &format!("status {NAME}"));
    assert!(
        table.contains("1 waiting, paused for") && rows(&table)[3].last() == Some(&"paused"),
        "{table}"
    );
    assert_eq!(json_of(&server, &format!("pause {NAME} OFF")), json!({ "paused": 0 }));
    assert_eq!(job.succeeds(), "ran\n");

    output(&url, &format!("pause {NAME} 10m --group acme"));
    run(&url, "--no-wait --group acme", "true").fails(75, "paused");
    run(&url, "--no-wait --group bolt", "true").succeeds();
    Process::start(&mut sem(&url, &format!("pause {NAME} soon"))).fails(64, "a time such as 30s");
}

#[test]
fn a_weight_and_a_bound_on_the_queue_reach_the_server() {
    let server = Server::start();
    occupy(&server);
    let mut monitor = server.connect();
    monitor.ok("MONITOR");
    let _waiter = run(&server.url(), "--group acme --group-weight 3", "true");
    while !monitor.receive().text().contains(r#""GROUPWEIGHT" "3""#) {}
    run(&server.url(), "--group acme --max-waiters 1", "true").fails(75, "its queue is full, at 1");
}
