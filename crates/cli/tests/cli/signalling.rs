//! `run`: the command gets the signals that it would get without us, and no more.

use std::fs;
use std::process::Command;

use rustix::process::{Pid, Signal, getpgid, kill_process, kill_process_group};
use tempfile::TempDir;
use testbed::{Server, wait_until};

use crate::support::*;

/// It reports each TERM and HUP, and ends at a USR1.
const COUNTING: &str = "trap 'echo got TERM' TERM; trap 'echo got HUP' HUP; trap 'exit 0' USR1; \
    echo supervisor $PPID; echo started; while :; do sleep 0.02; done 2>/dev/null";

/// Signals are forwarded in order, so any second copy arrives before the USR1.
fn signals_got(mut job: Process, launcher: Pid) -> Vec<String> {
    kill_process(launcher, Signal::USR1).unwrap();
    job.wait();
    job.stdout().lines().filter_map(|line| Some(line.strip_prefix("got ")?.into())).collect()
}

/// The process and all its descendants, parents first.
fn tree(root: Pid) -> Vec<Pid> {
    let processes = procfs::process::all_processes().unwrap().flatten();
    let stats = processes.filter_map(|process| process.stat().ok());
    let children = Vec::from_iter(stats.filter(|stat| stat.ppid == root.as_raw_pid()));
    let below = children.iter().flat_map(|child| tree(Pid::from_raw(child.pid).unwrap()));
    [root].into_iter().chain(below).collect()
}

fn terminate_each(processes: impl IntoIterator<Item = Pid>) {
    // A `sleep` may have ended meanwhile.
    processes.into_iter().for_each(|pid| kill_process(pid, Signal::TERM).unwrap_or_default());
}

#[test]
fn one_sigterm_arrives_whomever_it_is_sent_to() {
    let server = Server::start();
    let senders: [fn(&Process); 6] = [
        |job| job.signal(Signal::TERM),
        |job| terminate_each(job.pids("supervisor")),
        // As `kill $(pidof redis-sem)` does.
        |job| terminate_each([job.pid(), job.pids("supervisor")[0]]),
        |job| kill_process_group(job.pid(), Signal::TERM).unwrap(),
        |job| terminate_each(tree(job.pid())),
        |job| terminate_each(tree(job.pid()).into_iter().rev()),
    ];
    // Under `setsid` the command leaves the group, and misses what is sent to that.
    for wrapper in ["", "setsid"] {
        for (index, send) in senders.iter().enumerate() {
            let line = format!("run {NAME} -- {wrapper} sh -c");
            let job = Process::start(sem(&server.url(), &line).arg(COUNTING));
            job.wait_for_output("started");
            // Until the supervisor has left the group, a signal to the group reaches it too, and so
            // looks like a signal to every process.
            let supervisor = job.pids("supervisor")[0];
            wait_until("the supervisor has left the group", || {
                getpgid(Some(supervisor)) == Ok(supervisor)
            });
            send(&job);
            job.wait_for_output("got TERM");
            let launcher = job.pid();
            assert_eq!(signals_got(job, launcher), ["TERM"], "sender {index} {wrapper}");
        }
    }
}

#[test]
fn one_sigterm_arrives_under_timeout() {
    let server = Server::start();
    let mut command = Command::new("timeout");
    command.args(["1h", BINARY, "--url", &server.url(), "run", NAME, "--", "sh", "-c", COUNTING]);
    let job = Process::start(&mut command);
    job.wait_for_output("started");
    let launcher = tree(job.pid())[1];
    // This is how its time runs out.
    job.signal(Signal::ALARM);
    job.wait_for_output("got TERM");
    assert_eq!(signals_got(job, launcher), ["TERM"]);
}

#[test]
fn a_signal_that_is_sent_again_arrives_again() {
    let server = Server::start();
    let job = running(&server.url(), "", COUNTING);
    for sent in 1..=2 {
        kill_process_group(job.pid(), Signal::HUP).unwrap();
        // Once this has been forwarded, the HUP before it has been dealt with.
        job.signal(Signal::TERM);
        wait_until("both arrive", || job.stdout().matches("got").count() >= 2 * sent);
    }
    job.signal(Signal::HUP);
    let launcher = job.pid();
    assert_eq!(signals_got(job, launcher), ["HUP", "TERM", "HUP", "TERM", "HUP"]);
}

#[test]
fn a_worker_that_outlives_its_script_gets_one_sigterm_too() {
    let server = Server::start();
    let worker = COUNTING.replace("started", "$0");
    let script = "sh -c \"$0\" inside & setsid sh -c \"$0\" outside & wait";
    let line = format!("run {NAME} --ttl 30s --kill-after 2s -- sh -c");
    let mut job = Process::start(sem(&server.url(), &line).args([script, &worker]));
    job.wait_for_output("inside");
    job.wait_for_output("outside");
    kill_process_group(job.pid(), Signal::TERM).unwrap();
    job.fails(143, "");
    assert_eq!(job.stdout().matches("got TERM").count(), 2);
}

#[test]
fn the_command_ignores_and_blocks_just_what_a_plain_one_would() {
    let server = Server::start();
    let mut seen = Vec::new();
    for setting in [
        "--default-signal",
        "--ignore-signal=PIPE",
        "--ignore-signal=CHLD,HUP,TTOU",
        "--block-signal=TERM,CHLD,WINCH",
    ] {
        let report = |wrapper: &[&str]| {
            let mut command = Command::new("env");
            command.arg(setting).args(wrapper).args(["grep", "^Sig[IB]", "/proc/self/status"]);
            let sets = Process::start(command.env("REDIS_URL", server.url())).succeeds();
            // Signals 32 and 33 belong to the C library.
            let set = |line: &str| u64::from_str_radix(&line[8..], 16).unwrap() & !(0b11 << 31);
            Vec::from_iter(sets.lines().map(set))
        };
        let plain = report(&[]);
        assert_eq!(report(&[BINARY, "run", NAME, "--"]), plain, "{setting}");
        assert!(!seen.contains(&plain));
        seen.push(plain);
    }
}

/// Preloaded into `redis-sem`, this sends `$STOP_SIGNAL` to the job at the last moment at which the
/// supervisor is still in the job's process group.
const STOP_BEFORE_SETSID: &str = r#"
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

pid_t setsid(void) {
    kill(0, atoi(getenv("STOP_SIGNAL")));
    return syscall(SYS_setsid);
}
"#;

#[test]
fn a_job_that_is_suspended_as_it_starts_keeps_its_lease() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("stop.c"), STOP_BEFORE_SETSID).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o", "stop.so", "stop.c"]).current_dir(&folder);
    assert!(compiler.status().unwrap().success());

    // A terminal sends the first for Ctrl-Z, and the others to a background job that uses it.
    let jobs = [Signal::TSTP, Signal::TTIN, Signal::TTOU].map(|signal| {
        let server = Server::start();
        let mut command = sem(&server.url(), &format!("run {NAME} --ttl 4s -- sh -c"));
        command.arg(UNTIL_TOLD).env("LD_PRELOAD", folder.path().join("stop.so"));
        let job = Process::start(command.env("STOP_SIGNAL", signal.as_raw().to_string()));
        wait_until("the job is stopped", || state(job.pid()) == Some('T'));
        (signal, server, job)
    });
    for (signal, server, mut job) in jobs {
        assert_eq!(status(&server)["holders"], 1, "{signal:?}");
        outlast_the_lease(&server);
        assert_eq!(status(&server)["holders"], 1, "{signal:?}");
        kill_process_group(job.pid(), Signal::CONT).unwrap();
        assert_eq!(job.let_finish().succeeds(), "started\n");
    }
}

#[test]
fn as_a_containers_first_process_every_subcommand_that_lasts_ends_at_sigterm() {
    let server = Server::start();
    occupy(&server);
    let port = testbed::Port::reserve();
    for line in [
        format!("exporter --listen 127.0.0.1:{}", port.number()),
        format!("status {NAME} --watch"),
        format!("acquire {NAME} --ttl 1m"),
        format!("run {NAME} -- true"),
        format!("drain {NAME}"),
        "ready --node 127.0.0.1:1".into(),
        "top".into(),
    ] {
        let mut command = with_default_signals("unshare");
        command.args([
            "--user",
            "--map-root-user",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            BINARY,
            "--url",
            &server.url(),
        ]);
        let mut outer = Process::start(command.args(line.split(' ')));
        let children = format!("/proc/{0}/task/{0}/children", outer.pid().as_raw_nonzero());
        // A signal that comes before the program is ready for it is dropped.
        let status = testbed::wait_for(&line, || {
            let first =
                std::fs::read_to_string(&children).ok().and_then(|pid| pid.trim().parse().ok());
            if let Some(first) = first.and_then(rustix::process::Pid::from_raw) {
                _ = rustix::process::kill_process(first, Signal::TERM);
            }
            outer.try_wait()
        });
        assert_eq!(status.code(), Some(143), "{line}: {}", outer.stderr());
    }
}
