use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;
use tempfile::TempDir;
use testbed::{Reply, Server, wait_for, wait_until};

pub const BINARY: &str = env!("CARGO_BIN_EXE_redis-sem");
/// It has a hash tag, so it suits a cluster too.
pub const NAME: &str = "{jobs}";
/// A script that runs until [`Process::let_finish`].
pub const UNTIL_TOLD: &str = "echo started; read line";

/// `redis-sem` with these arguments, which are separated by spaces.
pub fn sem(url: &str, line: &str) -> Command {
    let mut command = with_default_signals(BINARY);
    command.env("REDIS_URL", url).args(line.split_whitespace());
    command
}

/// Tests that run in a script's background ignore Ctrl-C, and would pass that on.
pub fn with_default_signals(program: &str) -> Command {
    let mut command = Command::new("env");
    command.args(["--default-signal", program]);
    command
}

/// Starts a shell script under `redis-sem run`.
pub fn run(url: &str, options: &str, script: &str) -> Process {
    Process::start(sem(url, &format!("run {NAME} {options} -- sh -c")).arg(script))
}

/// Like [`run`], and waits until the script has printed `started`.
#[track_caller]
pub fn running(url: &str, options: &str, script: &str) -> Process {
    let process = run(url, options, script);
    process.wait_for_output("started");
    process
}

/// The output of a call that must succeed, and say nothing on stderr.
#[track_caller]
pub fn output(url: &str, line: &str) -> String {
    Process::start(&mut sem(url, line)).succeeds()
}

pub fn json_of(server: &Server, line: &str) -> Value {
    serde_json::from_str(&output(&server.url(), &format!("{line} --json"))).unwrap()
}

pub fn rows(table: &str) -> Vec<Vec<&str>> {
    let rows = table.lines().map(|line| line.split("  ").map(str::trim));
    rows.map(|cells| cells.filter(|cell| !cell.is_empty()).collect()).collect()
}

/// A child in a process group of its own, which is killed when this is dropped.
pub struct Process {
    child: Child,
    streams: TempDir,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let streams = TempDir::new().unwrap();
        let file = |name| File::create(streams.path().join(name)).unwrap();
        command.stdin(Stdio::piped()).stdout(file("out")).stderr(file("err")).process_group(0);
        Self { child: command.spawn().unwrap(), streams }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(self.streams.path().join("out")).unwrap()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(self.streams.path().join("err")).unwrap()
    }

    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        wait_until(&format!("it prints {text:?}"), || self.stdout().contains(text));
    }

    /// The numbers that the script has printed on lines like `label 123`.
    pub fn pids(&self, label: &str) -> Vec<Pid> {
        let pid = |line: &str| Pid::from_raw(line.strip_prefix(label)?.trim().parse().ok()?);
        self.stdout().lines().filter_map(pid).collect()
    }

    pub fn let_finish(&mut self) -> &mut Self {
        writeln!(self.child.stdin.as_ref().unwrap(), "go").unwrap();
        self
    }

    pub fn try_wait(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("it exits", || self.try_wait())
    }

    #[track_caller]
    pub fn succeeds(&mut self) -> String {
        assert_eq!((self.wait().code(), self.stderr().as_str()), (Some(0), ""));
        self.stdout()
    }

    #[track_caller]
    pub fn fails(&mut self, status: i32, message: &str) {
        assert_eq!(self.wait().code(), Some(status), "{}", self.stderr());
        assert!(self.stderr().contains(message), "{}", self.stderr());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            kill_process_group(self.pid(), Signal::KILL).unwrap();
            self.child.wait().unwrap();
        }
    }
}

/// The letter that `ps` shows, or none for a process that has ended.
pub fn state(pid: Pid) -> Option<char> {
    let stat = procfs::process::Process::new(pid.as_raw_pid()).and_then(|process| process.stat());
    stat.ok().map(|stat| stat.state).filter(|state| !"ZX".contains(*state))
}

pub fn all_gone(pids: &[Pid]) -> bool {
    pids.iter().all(|&pid| state(pid).is_none())
}

pub fn status(server: &Server) -> Reply {
    server.connect().ok(format!("SEM.STATUS {NAME} FULL"))
}

pub fn address(server: &Server) -> String {
    format!("127.0.0.1:{}", server.port())
}

pub fn expiry(server: &Server) -> i64 {
    status(server)["leases"].list()[0]["expires_at"].int()
}

#[track_caller]
pub fn wait_for_waiters(server: &Server, count: i64) {
    let mut observer = server.connect();
    wait_until(&format!("{count} wait"), || {
        let reply = observer.call(format!("SEM.STATUS {NAME}"));
        reply.code().is_none() && reply["waiters"] == count
    });
}

/// Takes the only permit as the owner `other`.
pub fn occupy(server: &Server) {
    server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER other TTL 600000"));
}

pub fn vacate(server: &Server) {
    assert_eq!(server.connect().ok(format!("SEM.RELEASE {NAME} other")), 1);
}

/// Waits until a lease that nobody refreshed would be over.
pub fn outlast_the_lease(server: &Server) {
    let (end, mut clock) = (expiry(server), server.connect());
    wait_until("the lease's first TTL is over", || clock.now_ms() > end);
}
