//! `run`: labels, the notice before SIGKILL, refusals, and the minimum hold.

use rustix::process::{Signal, kill_process};
use testbed::{Server, wait_until};

use crate::support::*;

#[test]
fn a_label_shows_in_status_and_makes_no_two_jobs_one() {
    let server = Server::start();
    let labelled = |label: &str| {
        let mut command = sem(&server.url(), &format!("run {NAME} --label"));
        Process::start(command.args([label, "--", "sh", "-c", UNTIL_TOLD]))
    };
    let mut first = labelled("nightly \x1b[2J");
    first.wait_for_output("started");
    let mut second = labelled("nightly \x1b[2J");
    wait_for_waiters(&server, 1);
    let table = output(&server.url(), &format!("status {NAME}"));
    assert_eq!(table.matches(r":nightly \x1b[2J  ").count(), 2, "{table}");
    first.let_finish().succeeds();
    second.let_finish().succeeds();
    labelled(&"é".repeat(200)).let_finish().succeeds();
    labelled(&"é".repeat(201)).fails(64, "at most 400 bytes");
}

#[test]
fn kill_after_sets_the_notice() {
    let server = Server::start();
    // The default notice would outlast the test.
    let script =
        "trap 'echo got TERM' TERM; echo started; while :; do sleep 0.02; done 2>/dev/null";
    let mut job = running(&server.url(), "--ttl 1h --kill-after 2s", script);
    output(&server.url(), &format!("reset {NAME}"));
    job.fails(76, "lost");
    assert!(job.stdout().contains("got TERM"));
}

#[test]
fn a_notice_that_the_lease_cannot_cover_is_refused() {
    let server = Server::start();
    let mut refused = run(&server.url(), "--kill-after 1m", "echo ran");
    refused.fails(64, "which is 30s: add --ttl '3m'");
    assert_eq!((refused.stdout().as_str(), status(&server)["holders"].int()), ("", 0));
    run(&server.url(), "--kill-after 1m --ttl 3m", "true").succeeds();
    occupy(&server);
    run(&server.url(), "--kill-after 1m --ttl 2m", "true").fails(64, "a third of the TTL");
}

#[test]
fn busy_can_be_quiet_and_have_any_status_but_trouble_cannot() {
    let mut server = Server::with(&["semaphore.failover-grace 600000"]);
    let url = server.url();
    occupy(&server);
    run(&url, "--no-wait --conflict-exit-code 9", "true").fails(9, "busy");
    assert_eq!(run(&url, "--timeout 0.1s -E 0 -q", "echo ran").succeeds(), "");
    run(&url, "--limit 2 -E 0 -q", "exit 75").fails(75, "");
    server.kill();
    run(&url, "--no-wait -E 0 -q", "true").fails(69, "cannot reach");
    server.restart();
    run(&url, "--no-wait -E 0 -q", "true").fails(75, "grace period");
}

/// The manual's cron line, on a server that saves nothing and has a short grace period.
fn runs_once(crash: fn(&mut Server, Process)) {
    const CRON: &str = "--no-wait --hold-at-least 5m";
    let mut server = Server::with(&["semaphore.default-ttl 1000", "semaphore.failover-grace 1000"]);
    let job = running(&server.url(), CRON, &format!("echo supervisor $PPID; {UNTIL_TOLD}"));
    crash(&mut server, job);
    let mut clock = server.connect();
    let an_ordinary_leases_end = clock.now_ms() + 1000;
    wait_until("only a long lease can keep the next host out", || {
        clock.now_ms() > an_ordinary_leases_end && status(&server)["grace"] == 0
    });
    run(&server.url(), CRON, "echo ran").fails(75, "busy");
    let lease = status(&server)["leases"].list()[0].clone();
    assert!(lease["expires_at"].int() - lease["acquired_at"].int() >= 299_000);
}

#[test]
fn a_cron_job_runs_once_if_the_server_crashes_after_it() {
    runs_once(|server, mut job| {
        job.let_finish().succeeds();
        server.kill();
        server.restart();
    });
}

#[test]
fn a_cron_job_runs_once_if_the_server_crashes_during_it() {
    runs_once(|server, mut job| {
        server.kill();
        server.restart();
        job.let_finish().succeeds();
    });
}

#[test]
fn a_cron_job_runs_once_if_the_server_is_down_when_it_ends() {
    runs_once(|server, mut job| {
        server.kill();
        job.let_finish().fails(0, "left to end");
        server.restart();
    });
}

#[test]
fn a_cron_job_runs_once_if_its_machine_crashes() {
    runs_once(|_, mut job| {
        kill_process(job.pids("supervisor")[0], Signal::KILL).unwrap();
        job.wait();
    });
}

#[test]
fn the_url_has_a_variable_of_its_own_which_the_job_doesnt_get() {
    let server = Server::start();
    let mut command = sem("redis://the-applications-own", &format!("run {NAME} --"));
    command
        .args(["sh", "-c", "echo $REDIS_URL ${REDIS_SEM_URL-unset}"])
        .env("REDIS_SEM_URL", server.url());
    let mut job = Process::start(&mut command);
    job.succeeds();
    assert_eq!(job.stdout(), "redis://the-applications-own unset\n");
}
