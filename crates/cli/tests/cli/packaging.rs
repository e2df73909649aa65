//! `cargo install`. The other ways out of the checkout are in tests/packages.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use testbed::{Server, paths};

use crate::support::*;

#[track_caller]
fn perform(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

fn runs_a_job(binary: &Path, server: &Server) {
    let mut command = Command::new(binary);
    command.args(["--url", &server.url(), "run", "job", "--", "printenv", "SEM_NAME"]);
    assert_eq!(Process::start(command.current_dir(server.dir())).succeeds(), "job\n");
}

#[test]
#[ignore = "a build of its own, which `make test-installs` runs"]
fn cargo_installs_it_from_git_without_libclang() {
    // The same sources make the same commit in the same place, so cargo keeps its earlier work.
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cargo-install");
    let (repository, build) = (kept.join("repository"), kept.join("target"));
    drop(fs::remove_dir_all(&repository));
    fs::create_dir_all(&repository).unwrap();
    let copy = r#"git ls-files -z Cargo.* src crates clients | xargs -0 cp --parents -t "$0""#;
    perform(Command::new("sh").args(["-c", copy]).arg(&repository).current_dir(paths::root()));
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
