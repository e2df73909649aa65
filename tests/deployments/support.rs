//! What the topics share.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use testbed::{Connection, Reply, Server, paths, wait_until};

/// Its hash tag makes the name good in a cluster too.
pub const NAME: &str = "{jobs}";
/// Milliseconds that no test outlasts.
pub const LONG: i64 = 600_000;
/// For tests that end the grace period themselves.
pub const LONG_GRACE: &str = "semaphore.failover-grace 600000";
/// For a cluster that must not take a busy machine for a failure.
pub const LONG_NODE_TIMEOUT: &str = "cluster-node-timeout 15000";
/// Sentinels that are quick to give up on a node would add failovers of their own on a busy machine.
pub const NOT_ELIGIBLE: &str = "replica-priority 0";

/// Takes an ordinary lease of [`NAME`], once the primary has this many voters and they all back it.
pub fn hold_under_voters(primary: &Server, voters: i64) -> Connection {
    let mut client = primary.connect();
    wait_until("its voters back it", || {
        ["voters", "voters_backing"].map(|field| client.info_int(&format!("semaphore_{field}")))
            == [voters; 2]
    });
    client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 9 OWNER holder BLOCK 0"));
    client
}

/// A call for the only permit of [`NAME`], which waits for as long as it takes.
pub fn wait_as(owner: &str) -> String {
    format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER {owner} TTL {LONG} BLOCK 0")
}

/// Takes the only permit of [`NAME`]. It blocks, since a primary that a busy machine has stalled
/// refuses for a moment.
#[track_caller]
pub fn hold(client: &mut Connection, owner: &str) -> Reply {
    client.ok(wait_as(owner))
}

#[track_caller]
pub fn status(client: &mut Connection) -> Reply {
    client.ok(format!("SEM.STATUS {NAME}"))
}

/// Asserts that [`NAME`] refuses a caller that would fit, with the time left and this reason.
#[track_caller]
pub fn assert_in_grace(client: &mut Connection, reason: &str) -> i64 {
    let refusal = client.call(format!("SEM.ACQUIRE {NAME} LIMIT 100"));
    assert_eq!(refusal.code(), Some("SEMGRACE"), "{refusal:?}");
    assert!(refusal.error().contains(reason), "{refusal:?}");
    refusal.error().split(' ').nth(1).unwrap().parse().unwrap()
}

#[track_caller]
pub fn assert_no_grace(client: &mut Connection) {
    assert_eq!(client.info_int("semaphore_grace_ms"), 0);
    assert_eq!(client.ok("SEM.ACQUIRE {probe} LIMIT 100 TTL 1")["limit"], 100);
}

/// A primary and its replica, in sync.
pub fn pair(config: &[&str]) -> (Server, Server) {
    let (primary, replica) = (Server::with(config), Server::with(config));
    replica.follow(&primary);
    (primary, replica)
}

/// Drops the primary's replicas and keeps them out, so that its next writes reach none.
pub fn cut_replication(primary: &mut Connection) {
    primary.ok("ACL SETUSER default -psync -sync");
    primary.ok("CLIENT KILL TYPE replica");
}

pub fn wait_for_role(server: &Server, role: &str) {
    let mut client = server.connect();
    wait_until("the role changes", || client.info("role") == role);
}

/// Returns once the server's wall clock has reached this time.
pub fn wait_for_clock(client: &mut Connection, unix_ms: i64) {
    wait_until("the server's clock gets there", || client.now_ms() >= unix_ms);
}

/// Parks a waiter behind a holder, and runs `then` in the transaction that cuts the holder's lease
/// short. So the lease lapses after `then`, however slow the machine is.
pub struct Lapse {
    pub waiter: Connection,
    at: i64,
}

impl Lapse {
    pub fn after(server: &Server, then: &str) -> Self {
        let mut client = server.connect();
        hold(&mut client, "holder");
        let waiter = server.park(wait_as("waiter"));
        let shorten = format!("SEM.ACQUIRE {NAME} OWNER holder TTL 100");
        wait_until("no stall is in doubt", || status(&mut client)["grace"] == 0);
        let replies = client.pipeline(["MULTI", &shorten, then, "EXEC"]);
        let [lease, outcome] = replies[3].list() else { panic!("{replies:?}") };
        assert_eq!(outcome.code(), None, "{outcome:?}");
        Self { waiter, at: lease["expires_at"].int() }
    }

    /// Asserts that the permit lies idle well past the time at which a timer would hand it off.
    #[track_caller]
    pub fn assert_held_back(&self, client: &mut Connection) {
        wait_for_clock(client, self.at + 400);
        let status = status(client);
        assert_eq!((status["holders"].int(), status["waiters"].int()), (0, 1), "{status:?}");
    }
}

/// The files by which the module tells a crash from a first start.
pub fn markers(dir: &Path) -> usize {
    files_ending_in("marker", dir).len()
}

pub fn files_ending_in(extension: &str, dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|ending| ending == extension)).collect()
}

/// Runs the calls in one transaction, and gives their replies. Acquires get the inbox `box`, which those of long
/// leases need, and all must be granted.
#[track_caller]
pub fn transaction(client: &mut Connection, calls: impl IntoIterator<Item = String>) -> Vec<Reply> {
    client.ok("SEM.LISTEN box");
    let with_inbox = |call: String| match call.starts_with("SEM.ACQUIRE") {
        true => format!("{call} INBOX box"),
        false => call,
    };
    let calls = calls.into_iter().map(with_inbox);
    let lines = ["MULTI".into()].into_iter().chain(calls).chain(["EXEC".into()]);
    let mut replies = client.pipeline(lines).pop().unwrap().list().to_vec();
    let mut events = Vec::new().into_iter();
    for reply in replies.iter_mut().filter(|reply| **reply == "WAITING") {
        while events.len() == 0 {
            events = client.ok("SEM.LISTEN box BLOCK 0").list().to_vec().into_iter();
        }
        *reply = events.next().unwrap()["grant"].clone();
    }
    assert_eq!(replies.iter().find(|reply| reply.is_nil() || reply.code().is_some()), None);
    replies
}

/// Compiles one of this folder's C files to a shared library in `dir`.
pub fn compile_shim(source: &str, dir: &Path) -> PathBuf {
    let library = dir.join(source).with_extension("so");
    run(Command::new("cc")
        .args(["-shared", "-fPIC", "-g", "-Wall", "-Werror", "-o"])
        .arg(&library)
        .arg(paths::root().join("tests/deployments").join(source))
        .arg("-ldl"));
    library
}

/// Runs a program that must succeed, and gives what it printed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {text}");
    text
}

/// Makes every lease of these tests a long one, and their grace periods brief.
pub const BRIEF_GRACE: &str = "semaphore.failover-grace 200";

/// Takes all three permits of [`NAME`] for ever, and gives the token.
#[track_caller]
pub fn persist(client: &mut Connection) -> i64 {
    client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 3 OWNER long PERMITS 3 PERSIST BLOCK 0"))["token"]
        .int()
}

/// Asserts that the lease from [`persist`] is whole once any grace period is over, that it pauses
/// nothing else, and that its release frees the semaphore.
#[track_caller]
pub fn assert_persists(client: &mut Connection, token: i64) {
    assert_eq!(client.ok(format!("SEM.ACQUIRE {NAME}:other LIMIT 9 TTL 1 BLOCK 0"))["limit"], 9);
    assert!(client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 3 BLOCK 1")).is_nil());
    assert_eq!(client.ok(format!("SEM.REFRESH {NAME} long TOKEN {token}")), -1);
    assert_eq!(client.ok(format!("SEM.RELEASE {NAME} long")), 1);
    assert!(
        client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 3 PERMITS 3 TTL 1 BLOCK 0"))["token"].int()
            > token
    );
}

pub fn crash(server: &mut Server) -> Connection {
    server.kill();
    server.restart();
    server.connect()
}

pub fn stop_and_start(server: &mut Server, options: &str) -> Connection {
    assert!(server.shut_down(options).success());
    server.restart();
    server.connect()
}

/// Waits until the node has this `semaphore_grace_reason`.
#[track_caller]
pub fn wait_for_reason(client: &mut Connection, reason: &str) {
    wait_until(reason, || client.info("semaphore_grace_reason") == reason);
}
