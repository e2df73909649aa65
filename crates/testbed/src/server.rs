use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::shim::{Disk, Field, Shim};
use crate::{Connection, Port, paths, wait_for, wait_until};

const BASE_CONFIG: &str = "save \"\"
enable-debug-command yes
enable-module-command yes
repl-diskless-sync-delay 0";

/// The second address is optional and reserved for documentation, so the server fails to bind it,
/// and listens on loopback alone.
const SEEMINGLY_REACHABLE: &str = "bind 127.0.0.1 -203.0.113.1\nprotected-mode no";

/// How to start a server, for when [`Server::start`] and [`Server::with`] are not enough.
#[derive(Clone)]
pub struct Launch {
    /// The library to load at start, if any.
    pub module: Option<PathBuf>,
    pub module_args: String,
    /// Lines of redis.conf. The port, the address, the folder and the log are the harness's.
    pub config: Vec<String>,
    /// A program to run the server under, with its arguments.
    pub wrapper: Vec<OsString>,
    /// Arguments after the config file, such as `--sentinel`.
    pub args: Vec<String>,
    pub env: Vec<(String, OsString)>,
    /// Allows [`Server::step_clock`], [`Server::set_disk`] and a [`Partition`](crate::Partition). It
    /// needs Linux.
    pub shimmed: bool,
    /// Configures the server like one that other machines can reach, though none can.
    pub seems_reachable: bool,
}

impl Launch {
    /// A server without the module.
    pub fn bare(config: &[&str]) -> Self {
        Self {
            module: None,
            module_args: String::new(),
            config: BASE_CONFIG.lines().chain(config.iter().copied()).map(String::from).collect(),
            wrapper: Vec::new(),
            args: Vec::new(),
            env: Vec::new(),
            shimmed: false,
            seems_reachable: false,
        }
    }

    pub fn with_module(config: &[&str]) -> Self {
        Self { module: Some(paths::module()), ..Self::bare(config) }
    }

    /// A server with the module that is [`shimmed`](#structfield.shimmed).
    pub fn shimmed(config: &[&str]) -> Self {
        Self { shimmed: true, ..Self::with_module(config) }
    }

    /// The same launch with more lines of redis.conf, which later ones override.
    pub(crate) fn after(&self, lines: &[&str]) -> Self {
        let lines = lines.iter().copied().map(String::from);
        Self { config: lines.chain(self.config.iter().cloned()).collect(), ..self.clone() }
    }

    /// Starts the server and waits until it has loaded its data.
    pub fn start(self) -> Server {
        let mut server = self.spawn();
        server.wait_ready();
        server
    }

    /// Starts the server without waiting, for one that is expected to refuse.
    pub fn spawn(self) -> Server {
        let (port, dir) = (Port::reserve(), TempDir::with_prefix("semaphore-test-").unwrap());
        let module =
            self.module.iter().map(|path| format!("loadmodule {path:?} {}", self.module_args));
        let bind = if self.seems_reachable { SEEMINGLY_REACHABLE } else { "bind 127.0.0.1" };
        let own = format!("port {}\n{bind}\ndir {:?}\nlogfile \"\"\n", port.number(), dir.path());
        let lines: Vec<_> = module.chain(self.config.iter().cloned()).chain([own]).collect();
        fs::write(dir.path().join("redis.conf"), lines.join("\n")).unwrap();
        let shim = self.shimmed.then(|| Arc::new(Shim::install()));
        Server { process: self.run_in(dir.path(), shim.as_deref()), launch: self, shim, port, dir }
    }

    fn run_in(&self, dir: &Path, shim: Option<&Shim>) -> Child {
        let log = File::options().create(true).append(true).open(dir.join("server.log")).unwrap();
        let mut words = self.wrapper.iter().cloned().chain([paths::server().into()]);
        Command::new(words.next().unwrap())
            .args(words)
            .arg(dir.join("redis.conf"))
            .args(&self.args)
            .envs(self.env.iter().cloned())
            .envs(shim.into_iter().flat_map(Shim::env))
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap()
    }
}

/// A running server. Dropping it kills it, and fails the test if it crashed or the module panicked.
pub struct Server {
    launch: Launch,
    process: Child,
    shim: Option<Arc<Shim>>,
    port: Port,
    dir: TempDir,
}

impl Server {
    /// A server with the module and no persistence.
    pub fn start() -> Self {
        Self::with(&[])
    }

    /// A server with the module and these lines of redis.conf.
    pub fn with(config: &[&str]) -> Self {
        Launch::with_module(config).start()
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port())
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir().join("server.log")).unwrap_or_default())
            .into_owned()
    }

    #[track_caller]
    pub fn connect(&self) -> Connection {
        Connection::open(self.port()).unwrap()
    }

    /// Sends a blocking command on a new connection, and returns that once the server has parked it.
    #[track_caller]
    pub fn park(&self, line: impl AsRef<str>) -> Connection {
        self.park_on(self.connect(), line)
    }

    /// Like [`Self::park`], on a connection that the test has prepared.
    #[track_caller]
    pub fn park_on(&self, mut waiter: Connection, line: impl AsRef<str>) -> Connection {
        let list = format!("CLIENT LIST ID {}", waiter.ok("CLIENT ID").int());
        waiter.send(&line);
        let mut observer = self.connect();
        // A short wait may be over before we look, so having run the command counts as parked.
        let command = format!("cmd={}", line.as_ref().split(' ').next().unwrap().to_lowercase());
        wait_until("the call is parked", || {
            observer.ok(&list).text().to_lowercase().contains(&command)
        });
        waiter
    }

    /// Makes this server a replica of `primary`, and waits until writes flow.
    pub fn follow(&self, primary: &Server) {
        self.connect().ok(format!("REPLICAOF 127.0.0.1 {}", primary.port()));
        self.wait_in_sync(primary);
    }

    /// Waits until writes flow from `primary` to this replica.
    pub fn wait_in_sync(&self, primary: &Server) {
        let mut replica = self.connect();
        wait_until("the replica is in sync", || replica.info("master_link_status") == "up");
        // The stream starts with the replica's first acknowledgement.
        primary.connect().ok("PUBLISH testbed sync");
        self.catch_up(primary);
    }

    /// Waits until this replica has applied all that `primary` has written so far.
    pub fn catch_up(&self, primary: &Server) {
        let written = primary.connect().info_int("master_repl_offset");
        let mut replica = self.connect();
        wait_until("the replica catches up", || replica.info_int("master_repl_offset") >= written);
    }

    /// `redis-cli`, aimed at this server.
    pub fn cli(&self) -> Command {
        let mut cli = Command::new(paths::cli());
        cli.args(["-h", "127.0.0.1", "-p", &self.port().to_string()]);
        cli
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn freeze(&self) {
        self.signal(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    /// Steps the wall clock forward or back. The step outlasts a restart.
    pub fn step_clock(&self, ms: i64) {
        self.shim().set(Field::ClockOffsetMs, self.shim().get(Field::ClockOffsetMs) + ms);
        // Valkey reads the wall clock only once a millisecond.
        thread::sleep(Duration::from_millis(2));
    }

    /// Breaks or mends the disk under the module's journal. The state outlasts a restart.
    pub fn set_disk(&self, disk: Disk) {
        self.shim().set(Field::Disk, disk as i64);
    }

    /// How many of the server's threads are waiting for a [`Disk::Hung`].
    pub fn hung_disk_calls(&self) -> i64 {
        self.shim().get(Field::HungCalls)
    }

    pub(crate) fn shim(&self) -> &Arc<Shim> {
        self.shim.as_ref().expect("the server is shimmed")
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    /// Sends `SHUTDOWN` with these options and waits for the process to end.
    pub fn shut_down(&mut self, options: &str) -> ExitStatus {
        let mut connection = self.connect();
        connection.send(format!("SHUTDOWN {options}"));
        self.wait_exit()
    }

    pub fn wait_exit(&mut self) -> ExitStatus {
        wait_for("the server exits", || self.process.try_wait().unwrap())
    }

    /// Empties a stopped server's folder, but for the log and the files of its configuration.
    pub fn lose_folder(&self) {
        for entry in fs::read_dir(self.dir()).unwrap().map(Result::unwrap) {
            let path = entry.path();
            if path.is_dir() {
                fs::remove_dir_all(path).unwrap();
            } else if path.extension().is_none_or(|kind| kind != "conf" && kind != "log") {
                fs::remove_file(path).unwrap();
            }
        }
    }

    /// Starts a stopped server again, with the same port, folder and redis.conf.
    pub fn restart(&mut self) {
        self.restart_with(&[]);
    }

    /// Like [`Self::restart`], with more arguments for this once, such as `--appendonly yes`.
    pub fn restart_with(&mut self, args: &[&str]) {
        assert!(self.process.try_wait().unwrap().is_some(), "the server is still running");
        let mut launch = self.launch.clone();
        launch.args.extend(args.iter().copied().map(String::from));
        self.process = launch.run_in(self.dir.path(), self.shim.as_deref());
        self.wait_ready();
    }

    fn wait_ready(&mut self) {
        wait_until("the server answers", || {
            assert!(self.process.try_wait().unwrap().is_none(), "the server exited at start");
            let pong = Connection::open(self.port())
                .and_then(|mut connection| connection.try_call("PING"));
            pong.is_ok_and(|reply| reply.code() != Some("LOADING"))
        });
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        let log = self.log();
        if thread::panicking() {
            let lines: Vec<_> = log.lines().collect();
            let crash = lines.iter().position(|line| line.contains("BUG REPORT START"));
            let shown = lines.iter().skip(crash.unwrap_or(lines.len().saturating_sub(20))).take(60);
            eprintln!("--- log of port {}", self.port());
            shown.for_each(|line| eprintln!("{line}"));
        } else {
            let panicked =
                log.lines().any(|line| line.contains("panicked") && !line.contains("SEM.PANIC"));
            assert!(!panicked && !log.contains("BUG REPORT START"), "the server failed:\n{log}");
        }
    }
}
