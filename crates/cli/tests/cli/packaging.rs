//! The ways in which the binary leaves the checkout.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use testbed::{Launch, Server, paths};

use crate::support::*;

#[track_caller]
fn perform(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Runs a target on the module and the binary under test, instead of on a new release build.
fn make(target: &str, variable: &str, folder: &Path) {
    perform(
        Command::new("make")
            .args([target, "--assume-old=build", "--assume-old=build-cli"])
            .arg(format!("{variable}={}", folder.display()))
            .arg(format!("MODULE={}", paths::module().display()))
            .arg(format!("CLI={BINARY}"))
            .env_remove("MAKEFLAGS")
            .current_dir(paths::root()),
    );
}

fn runs_a_job(binary: &Path, server: &Server) {
    let mut command = Command::new(binary);
    command.args(["--url", &server.url(), "run", "job", "--", "printenv", "SEM_NAME"]);
    assert_eq!(Process::start(command.current_dir(server.dir())).succeeds(), "job\n");
}

#[test]
fn cargo_installs_it_from_git_without_libclang() {
    // The same sources make the same commit in the same place, so cargo keeps its earlier work.
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cargo-install");
    let (repository, build) = (kept.join("repository"), kept.join("target"));
    drop(fs::remove_dir_all(&repository));
    fs::create_dir_all(&repository).unwrap();
    let sources = ["Cargo.toml", "Cargo.lock", "src", "crates"];
    perform(Command::new("cp").arg("-R").args(sources).arg(&repository).current_dir(paths::root()));
    for line in ["init", "add .", "-c user.name=test -c user.email= commit -m snapshot"] {
        let mut git = Command::new("git");
        git.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        git.envs(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|date| (date, "2020-01-01T00:00Z")));
        perform(git.args(line.split(' ')).current_dir(&repository));
    }

    let elsewhere = TempDir::new().unwrap();
    perform(
        Command::new(env!("CARGO"))
            .args(["install", "redis-sem", "--locked", "--debug", "--root", ".", "--git"])
            .arg(format!("file://{}", repository.display()))
            .env("CARGO_TARGET_DIR", build)
            .env("LIBCLANG_PATH", elsewhere.path())
            .current_dir(&elsewhere),
    );
    runs_a_job(&elsewhere.path().join("bin/redis-sem"), &Server::start());
}

#[test]
fn make_install_installs_it() {
    let prefix = TempDir::new().unwrap();
    make("install", "PREFIX", prefix.path());
    runs_a_job(&prefix.path().join("bin/redis-sem"), &Server::start());
}

#[test]
fn the_dist_archive_is_enough_to_run_a_job() {
    let (dist, elsewhere) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    make("dist", "DIST", dist.path());
    let archive = fs::read_dir(&dist).unwrap().next().unwrap().unwrap().path();
    assert!(archive.to_str().unwrap().contains(env!("CARGO_PKG_VERSION")));
    perform(Command::new("tar").arg("-xf").arg(archive).current_dir(&elsewhere));
    let unpacked = fs::read_dir(&elsewhere).unwrap().next().unwrap().unwrap().path();

    let example = fs::read_to_string(unpacked.join("redis.conf.example")).unwrap();
    let config: Vec<_> = example.lines().filter(|line| !line.starts_with("loadmodule")).collect();
    let module = Some(unpacked.join("libredis_semaphore.so"));
    runs_a_job(&unpacked.join("redis-sem"), &Launch { module, ..Launch::bare(&config) }.start());
}
