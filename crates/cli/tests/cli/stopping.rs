//! `run`: the command never outlives its lease.

use std::time::SystemTime;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use testbed::{Proxy, Server, wait_until};

use crate::support::*;

/// A command that sits out SIGTERM. So do its child, and an orphan in a session of its own.
const STUBBORN: &str = "echo supervisor $PPID; echo pid $$; trap '' TERM; \
    sleep 100 & echo pid $!; (setsid sleep 100 & echo pid $!); \
    (trap 'echo child got TERM' TERM; echo started; while :; do sleep 0.05; done) 2>/dev/null & \
    wait";

fn stubborn(url: &str, options: &str) -> (Process, Vec<Pid>) {
    let job = running(url, options, STUBBORN);
    let pids = job.pids("pid");
    assert_eq!(pids.iter().filter_map(|&pid| state(pid)).count(), 3);
    (job, pids)
}

#[test]
fn an_eviction_brings_sigterm_and_then_sigkill() {
    let server = Server::start();
    let (mut job, pids) = stubborn(&server.url(), "--ttl 6s");
    output(&server.url(), &format!("reset {NAME}"));
    job.fails(76, "someone else ended it");
    assert!(job.stdout().contains("child got TERM") && all_gone(&pids));
}

#[test]
fn a_revoked_job_is_stopped_before_the_next_starts() {
    let server = Server::start();
    let url = server.url();
    let script = "trap 'echo stopping; read line; exit' TERM; echo owner $SEM_OWNER started; \
        while :; do sleep 0.05; done 2>/dev/null";
    // No refresh falls within the test.
    let mut job = running(&url, "--ttl 10m", script);
    let owner = job.stdout().split(' ').nth(1).unwrap().to_owned();
    let mut next = run(&url, "", "echo ran");
    wait_for_waiters(&server, 1);
    Process::start(&mut sem(&url, &format!("revoke {NAME} nobody"))).fails(1, "doesn't hold");
    assert!(output(&url, &format!("revoke {NAME} {owner}")).contains("to leave"));
    job.wait_for_output("stopping");
    let table = output(&url, &format!("status {NAME}"));
    assert!(table.contains("1 waiting") && table.contains("(revoked)"), "{table}");
    job.let_finish().fails(76, "it was revoked");
    assert_eq!(next.succeeds(), "ran\n");
}

#[test]
fn with_a_silent_server_all_are_gone_before_the_lease_ends() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let (mut job, pids) = stubborn(&proxy.url(), "--ttl 10s");
    proxy.hang();
    wait_until("all are gone", || all_gone(&pids));
    let gone_at = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    assert!(gone_at < expiry(&server));
    job.fails(76, "no refresh succeeded");
    assert!(job.stdout().contains("child got TERM"));
}

#[test]
fn a_loss_that_shows_only_at_the_end_is_reported() {
    let server = Server::start();
    let script = format!("'{BINARY}' release \"$SEM_NAME\" \"$SEM_OWNER\"");
    run(&server.url(), "--ttl 10m", &script).fails(76, "lost");
}

#[test]
fn a_finished_job_keeps_its_status_if_the_release_fails() {
    let mut server = Server::start();
    let mut job = running(&server.url(), "--ttl 10m", UNTIL_TOLD);
    server.kill();
    job.let_finish().fails(0, "left to end with its TTL");
}

fn the_next_holder_finds_nothing_left(kill: fn(&Process)) {
    let server = Server::start();
    let (job, pids) = stubborn(&server.url(), "--ttl 10m");
    let pids: Vec<_> = pids.iter().map(|pid| pid.as_raw_pid().to_string()).collect();
    let script = format!("for pid in {}; do test ! -e /proc/$pid || exit; done", pids.join(" "));
    let mut next = run(&server.url(), "", &script);
    wait_for_waiters(&server, 1);
    kill(&job);
    next.succeeds();
}

#[test]
fn a_killed_wrapper_takes_its_job_with_it_and_frees_the_permit() {
    the_next_holder_finds_nothing_left(|job| job.signal(Signal::KILL));
}

#[test]
fn so_does_a_killed_process_group() {
    the_next_holder_finds_nothing_left(|job| kill_process_group(job.pid(), Signal::KILL).unwrap());
}

#[test]
fn a_killed_supervisor_takes_the_job_with_it() {
    let server = Server::start();
    let (mut job, pids) = stubborn(&server.url(), "");
    kill_process(job.pids("supervisor")[0], Signal::KILL).unwrap();
    assert_eq!(job.wait().code(), Some(137));
    assert!(all_gone(&pids));
}

#[test]
fn the_command_dies_even_if_both_are_killed() {
    let server = Server::start();
    let script = "echo supervisor $PPID; echo pid $$; echo started; exec sleep 100";
    let job = running(&server.url(), "", script);
    job.signal(Signal::STOP);
    wait_until("the launcher can't act", || state(job.pid()) == Some('T'));
    kill_process(job.pids("supervisor")[0], Signal::KILL).unwrap();
    wait_until("the command is gone", || all_gone(&job.pids("pid")));
}

#[test]
fn the_children_of_a_terminated_command_end_before_the_release() {
    let server = Server::start();
    let mut job = running(&server.url(), "", "sleep 100 & echo pid $!; echo started; wait");
    job.signal(Signal::TERM);
    job.fails(143, "");
    assert!(all_gone(&job.pids("pid")));
}

#[test]
fn a_hang_up_ends_a_stopped_job() {
    let server = Server::start();
    let mut job = running(&server.url(), "", "echo pid $$; echo started; exec sleep 100");
    let command = job.pids("pid")[0];
    kill_process(command, Signal::STOP).unwrap();
    wait_until("it has stopped", || state(command) == Some('T'));
    // A terminal that closes signals only its session's leader, as which `ssh -t` starts us.
    job.signal(Signal::HUP);
    job.fails(129, "");
    assert_eq!(status(&server)["holders"], 0);
}
