//! The configuration that the project ships and documents, and `make run`, which starts from it.

use std::env::consts::DLL_SUFFIX;
use std::fs::{self, File};
use std::os::unix::{fs::symlink, process::CommandExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;
use testbed::{Connection, Launch, Port, paths, wait_for};

use crate::support::*;

fn example() -> String {
    fs::read_to_string(paths::root().join("redis.conf.example")).unwrap()
}

#[test]
fn a_server_started_from_it_is_private_durable_and_evicts_nothing() {
    let checkout = checkout();
    let port = Port::reserve();
    let (_make, mut client) = MakeRun::start(checkout.path(), &port);
    assert_no_grace(&mut client);
    assert_eq!(client.info_int("semaphore_crash_detection"), 1);
    for (setting, value) in [
        ("bind", "127.0.0.1 -::1"),
        ("protected-mode", "yes"),
        ("appendonly", "yes"),
        ("maxmemory-policy", "noeviction"),
    ] {
        assert_eq!(client.ok(format!("CONFIG GET {setting}"))[setting], value);
    }
}

#[test]
fn its_optional_lines_are_valid_too() {
    let folder = TempDir::new().unwrap();
    let users = folder.path().join("users.acl");
    fs::write(&users, "user default on nopass ~* &* +@all\n").unwrap();
    let text = example().replace("/etc/redis/users.acl", users.to_str().unwrap());
    let is_optional =
        |line: &&str| ["aclfile ", "notify-"].iter().any(|start| line.starts_with(start));
    let optional: Vec<_> =
        text.lines().filter_map(|line| line.strip_prefix("# ")).filter(is_optional).collect();
    assert_eq!(optional.len(), 2);
    let server = Launch::with_module(&optional).start();
    let mut listener = server.connect();
    listener.ok(format!("SUBSCRIBE __keyspace@0__:{NAME}"));
    hold(&mut server.connect(), "holder");
    assert_eq!(listener.receive().list()[2], "sem.acquire");
}

#[test]
fn make_run_ctrl_c_make_run_has_no_pause_and_keeps_the_leases() {
    let (checkout, port) = (checkout(), Port::reserve());
    let (mut make, mut client) = MakeRun::start(checkout.path(), &port);
    hold(&mut client, "holder");
    make.signal("INT");
    wait_for("make exits", || make.0.try_wait().unwrap());

    let (_make, mut client) = MakeRun::start(checkout.path(), &port);
    assert_no_grace(&mut client);
    assert_eq!(status(&mut client)["holders"], 1);
}

/// As much of a built checkout as `make run` needs, so that the real one's data is left alone.
fn checkout() -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in ["Makefile", "redis.conf.example"] {
        fs::copy(paths::root().join(file), folder.path().join(file)).unwrap();
    }
    let release = folder.path().join("target/release");
    fs::create_dir_all(&release).unwrap();
    symlink(paths::module(), release.join(format!("libredis_semaphore{DLL_SUFFIX}"))).unwrap();
    folder
}

/// `make run` in a process group of its own, as a shell starts it.
struct MakeRun(Child);

impl MakeRun {
    fn start(checkout: &Path, port: &Port) -> (Self, Connection) {
        let log_path = checkout.join("make.log");
        let log = File::create(&log_path).unwrap();
        let child = Command::new("make")
            .args(["-o", "build", "-o", "redis", "run", &format!("PORT={}", port.number())])
            .current_dir(checkout)
            .env("REDIS_SERVER", paths::server())
            .env_remove("MAKEFLAGS")
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn();
        let mut make = Self(child.unwrap());
        let client = wait_for("the server answers", || {
            let exit = make.0.try_wait().unwrap();
            assert!(exit.is_none(), "{}", fs::read_to_string(&log_path).unwrap());
            let mut client = Connection::open(port.number()).ok()?;
            (client.try_call("PING").ok()? == "PONG").then_some(client)
        });
        (make, client)
    }

    /// Signals the whole group, as a terminal does.
    fn signal(&self, name: &str) {
        run(Command::new("bash").args(["-c", &format!("kill -s {name} -- -{}", self.0.id())]));
    }
}

impl Drop for MakeRun {
    fn drop(&mut self) {
        if self.0.try_wait().unwrap().is_none() {
            self.signal("KILL");
            self.0.wait().unwrap();
        }
    }
}
