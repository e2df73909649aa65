//! `run`: getting in, what the command gets, and exit statuses.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use rustix::process::{Signal, kill_process, kill_process_group};
use testbed::{Launch, Port, Server};

use crate::support::*;

#[test]
fn the_command_gets_its_lease_and_its_streams() {
    let server = Server::start();
    let script = "echo $SEM_NAME $SEM_OWNER $SEM_TOKEN $SEM_SLOT started; read line; \
        echo read $line >&2; exit 3";
    let mut job = running(&server.url(), "--slot --ttl 10m", script);
    let lease = status(&server)["leases"].list()[0].clone();
    let (owner, token) = (lease["owner"].text(), lease["token"].int());
    assert_eq!(job.stdout(), format!("{NAME} {owner} {token} 0 started\n"));
    assert_eq!(lease["expires_at"].int() - lease["acquired_at"].int(), 600_000);
    job.let_finish().fails(3, "read go");
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn no_shell_reads_the_arguments() {
    let server = Server::start();
    let mut command = sem(&server.url(), "run a -- printf [%s]");
    command.args(["$HOME; *", "", "--url", "--", "a b"]);
    assert_eq!(Process::start(&mut command).succeeds(), "[$HOME; *][][--url][--][a b]");
    let mut command = sem(&server.url(), "run a -- printf %q");
    command.arg(OsStr::from_bytes(b"\xff"));
    assert!(Process::start(&mut command).succeeds().contains("\\377"));
}

#[test]
fn a_nested_run_has_its_own_variables() {
    let server = Server::start();
    let script = format!("'{BINARY}' run inner -- sh -c 'echo $SEM_NAME ${{SEM_SLOT-none}}'");
    assert_eq!(run(&server.url(), "--slot", &script).succeeds(), "inner none\n");
}

#[test]
fn the_limit_is_the_set_one_or_the_option_or_one() {
    let server = Server::start();
    let url = server.url();
    occupy(&server);
    run(&url, "--no-wait", "echo ran").fails(75, "{jobs} is busy");
    run(&url, "--timeout 0.2s", "echo ran").fails(75, "busy");
    run(&url, "--timeout 0", "echo ran").fails(75, "busy");
    assert_eq!(run(&url, "--no-wait --limit 2", "echo ran").succeeds(), "ran\n");
    run(&url, "--no-wait --limit 2 --permits 2", "true").fails(75, "busy");
    run(&url, "--permits 2", "true").fails(70, "can never fit");
    output(&url, &format!("limit {NAME} 2"));
    run(&url, "--no-wait", "true").succeeds();
}

#[test]
fn a_grace_period_is_named_and_not_called_busy() {
    let mut server = Server::with(&["semaphore.failover-grace 600000"]);
    occupy(&server);
    server.kill();
    server.restart();
    let reason = format!(", after {}", status(&server)["grace_reason"].text());
    for options in ["--no-wait", "--timeout 0.1s"] {
        let mut refused = run(&server.url(), options, "true");
        refused.fails(75, "in a grace period for another");
        refused.fails(75, &reason);
    }
    assert!(output(&server.url(), &format!("status {NAME}")).contains(&reason));
    assert!(output(&server.url(), &format!("status {NAME} --json")).contains("grace_reason"));
}

#[test]
fn waiters_run_by_priority_and_print_nothing_off_a_terminal() {
    let server = Server::start();
    occupy(&server);
    let mut low = run(&server.url(), "--priority -1", "echo $SEM_TOKEN");
    wait_for_waiters(&server, 1);
    let mut high = run(&server.url(), "--timeout 5m", "echo $SEM_TOKEN");
    wait_for_waiters(&server, 2);
    run(&server.url(), "--timeout 1s", "true").fails(75, "busy");
    vacate(&server);
    assert!(high.succeeds() < low.succeeds());
}

#[test]
fn seniority_puts_a_run_ahead_of_those_who_came_since() {
    let server = Server::start();
    occupy(&server);
    let mut junior = run(&server.url(), "", "echo $SEM_TOKEN");
    wait_for_waiters(&server, 1);
    let mut senior = run(&server.url(), "--seniority 1h", "echo $SEM_TOKEN");
    wait_for_waiters(&server, 2);
    vacate(&server);
    assert!(senior.succeeds() < junior.succeeds());
}

#[test]
fn a_waiter_that_was_stopped_until_its_inbox_closed_joins_the_queue_again() {
    let server = Server::start();
    occupy(&server);
    let mut waiter = run(&server.url(), "", "echo ran");
    wait_for_waiters(&server, 1);
    kill_process_group(waiter.pid(), Signal::STOP).unwrap();
    wait_for_waiters(&server, 0);
    kill_process_group(waiter.pid(), Signal::CONT).unwrap();
    wait_for_waiters(&server, 1);
    vacate(&server);
    assert_eq!(waiter.succeeds(), "ran\n");
}

#[test]
fn too_few_descriptors_are_a_clear_error() {
    let server = Server::start();
    for limit in 5..=9 {
        let script = format!("ulimit -n {limit}; exec \"$0\" run {NAME} -- true");
        let mut command = Command::new("bash");
        command
            .args(["-c", &script, BINARY])
            .envs([("REDIS_URL", &*server.url()), ("LC_ALL", "C")]);
        Process::start(&mut command).fails(70, "Too many open files");
    }
}

#[test]
fn a_short_job_on_three_hosts_runs_once_with_a_minimum_hold() {
    let server = Server::start();
    let cron = || run(&server.url(), "--no-wait --hold-at-least 10m", "echo ran");
    assert_eq!(cron().succeeds(), "ran\n");
    cron().fails(75, "busy");
    cron().fails(75, "busy");
    let held = expiry(&server) - status(&server)["leases"].list()[0]["acquired_at"].int();
    assert!((599_000..660_000).contains(&held), "{held}");
}

#[test]
fn a_long_job_keeps_its_lease_and_needs_no_minimum_hold() {
    let server = Server::start();
    let mut job = running(&server.url(), "--ttl 4s --hold-at-least 1s", UNTIL_TOLD);
    outlast_the_lease(&server);
    job.let_finish().succeeds();
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn a_command_that_cannot_run_is_reported_as_a_shell_would() {
    let server = Server::start();
    let start =
        |program| Process::start(sem(&server.url(), &format!("run {NAME} --")).arg(program));
    start("no-such-program").fails(127, "no-such-program");
    start(server.dir().join("redis.conf").to_str().unwrap()).fails(126, "Permission denied");
    assert_eq!(run(&server.url(), "", "kill -TERM $$").wait().code(), Some(143));
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn our_own_failures_have_their_statuses() {
    let (bare, port) = (Launch::bare(&[]).start(), Port::reserve());
    let closed = format!("redis://127.0.0.1:{}", port.number());
    run(&closed, "", "true").fails(69, "cannot reach");
    Process::start(&mut sem(&closed, "list")).fails(69, "cannot reach");
    run(&closed, &format!("--url {}", bare.url()), "true").fails(70, "loadmodule");
    run("http://127.0.0.1:1", "", "true").fails(64, "redis://");
    run(&closed, "--ttl 30", "true").fails(64, "unit");
    run(&closed, "--limit 0", "true").fails(64, "--limit");
    run(&closed, "--no-wait --timeout 1s", "true").fails(64, "--timeout");
    Process::start(&mut sem(&closed, "run name true")).fails(64, "-- <COMMAND>");
}

#[test]
fn help_keeps_the_password_to_itself() {
    let help = output("redis://:hunter2@127.0.0.1:1", "run --help");
    assert!(help.contains("REDIS_URL") && !help.contains("hunter2"));
}

#[test]
fn an_ended_wait_is_not_acquired() {
    let server = Server::start();
    occupy(&server);
    let mut waiter = run(&server.url(), "", "true");
    wait_for_waiters(&server, 1);
    output(&server.url(), &format!("reset {NAME}"));
    waiter.fails(75, "reset");
}

#[test]
fn signals_reach_the_command() {
    let server = Server::start();
    let script = "for name in HUP INT QUIT USR1 USR2; do trap \"echo got $name\" $name; done; \
        trap 'exit 9' TERM; echo started; while :; do sleep 0.05; done";
    let mut job = running(&server.url(), "", script);
    let signals = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::USR1, Signal::USR2];
    for (signal, name) in signals.into_iter().zip(["HUP", "INT", "QUIT", "USR1", "USR2"]) {
        job.signal(signal);
        job.wait_for_output(&format!("got {name}"));
    }
    job.signal(Signal::TERM);
    job.fails(9, "");
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn a_signal_ends_a_wait() {
    let server = Server::start();
    occupy(&server);
    for signal in [Signal::TERM, Signal::KILL] {
        let mut waiter = run(&server.url(), "", "echo ran");
        wait_for_waiters(&server, 1);
        waiter.signal(signal);
        assert_eq!(waiter.wait().code(), (signal == Signal::TERM).then_some(143));
        wait_for_waiters(&server, 0);
        assert_eq!(waiter.stdout(), "");
    }
}

#[test]
fn what_the_caller_ignores_stays_ignored() {
    let server = Server::start();
    occupy(&server);
    let mut command = Command::new("bash");
    let script = format!("trap '' HUP CHLD; exec \"$0\" run {NAME} -- sh -c '{UNTIL_TOLD}'");
    let mut job =
        Process::start(command.args(["-c", &script, BINARY]).env("REDIS_URL", server.url()));
    wait_for_waiters(&server, 1);
    job.signal(Signal::HUP);
    vacate(&server);
    job.wait_for_output("started");
    job.signal(Signal::HUP);
    job.let_finish().succeeds();
}

#[test]
fn what_a_finished_command_leaves_behind_stays() {
    let server = Server::start();
    let mut job = run(&server.url(), "", "sleep 100 & echo pid $!");
    job.succeeds();
    let daemon = job.pids("pid")[0];
    assert!(state(daemon).is_some());
    kill_process(daemon, Signal::KILL).unwrap();
}
