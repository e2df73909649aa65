//! Jobs under `redis-sem run` that hold, wait and take turns while a procedure runs.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use tempfile::TempDir;
use testbed::{wait_for, wait_until};

/// Hash tags, one for each shard of a cluster. The first is in slot 0.
pub const TAGS: [&str; 3] = ["06S", "c", "a"];

/// Holds until its input closes. `mkdir` fails if another job is inside.
const LONG_JOB: &str = r#"exec "$SEM" run "{$TAG}:held" -- sh -ec 'mkdir held; cat; rmdir held'"#;
const SHORT_JOBS: &str = r#"
until [ -e stop ]; do
    "$SEM" run "{$TAG}:turns" -- sh -ec 'mkdir inside; sleep 0.4; rmdir inside; printf . >> turns'
    status=$?
    if [ $status = 69 ]; then : > turned-away; sleep 0.2; elif [ $status != 0 ]; then exit $status; fi
done"#;

/// A shell in a process group of its own, which is killed when this is dropped.
struct Shell {
    process: Child,
    log: PathBuf,
}

impl Shell {
    #[track_caller]
    fn assert_runs(&mut self) {
        let exit = self.process.try_wait().unwrap();
        assert!(exit.is_none(), "a job was lost: {exit:?}\n{}", self.log());
    }

    #[track_caller]
    fn finish(&mut self) {
        drop(self.process.stdin.take());
        let exit = wait_for("the job ends", || self.process.try_wait().unwrap());
        assert!(exit.success(), "a job failed: {exit}\n{}", self.log());
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        if self.process.try_wait().unwrap().is_none() {
            kill_process_group(Pid::from_child(&self.process), Signal::KILL).unwrap();
            self.process.wait().unwrap();
        }
    }
}

/// On one shard: a job that holds throughout, one that waits for it, and two that take turns.
struct Jobs {
    long: Vec<Shell>,
    short: Vec<Shell>,
    tag: &'static str,
    program: PathBuf,
    url: String,
    folder: TempDir,
}

impl Jobs {
    fn shell(&self, script: &str) -> Shell {
        let log = self.folder.path().join("log");
        let process = Command::new("sh")
            .args(["-c", script])
            .envs([("TAG", self.tag), ("REDIS_URL", &self.url)])
            .env("SEM", &self.program)
            .current_dir(&self.folder)
            .stdin(Stdio::piped())
            .stderr(File::options().create(true).append(true).open(&log).unwrap())
            .process_group(0)
            .spawn();
        Shell { process: process.unwrap(), log }
    }

    /// Waits until the long jobs' semaphore has one holder and this many waiters.
    fn holder(&mut self, waiters: usize) -> Value {
        wait_for("one job holds, and the others wait", || {
            self.long.iter_mut().for_each(Shell::assert_runs);
            let mut status = Command::new(&self.program);
            status.args([
                "--url",
                &self.url,
                "status",
                "--json",
                &format!("{{{}}}:held", self.tag),
            ]);
            let status: Value = serde_json::from_slice(&status.output().unwrap().stdout).ok()?;
            (status["holders"] == 1 && status["waiters"] == waiters)
                .then(|| status["leases"][0].clone())
        })
    }

    fn take_turns(&mut self) {
        let file = self.folder.path().join("turns");
        let turns = || fs::read(&file).unwrap_or_default().len();
        let before = turns();
        // The first may have been granted earlier.
        wait_until("short jobs take turns", || {
            self.long.iter_mut().chain(&mut self.short).for_each(Shell::assert_runs);
            turns() >= before + 2
        });
    }
}

pub struct Load(Vec<Jobs>);

impl Load {
    /// Returns once jobs of this `redis-sem` hold, wait and take turns under each tag.
    pub fn start(program: &Path, url: &str, tags: &[&'static str]) -> Self {
        let start = |&tag| {
            let (program, url, folder) = (program.into(), url.into(), TempDir::new().unwrap());
            let mut jobs = Jobs { long: Vec::new(), short: Vec::new(), tag, program, url, folder };
            for waiters in [0, 1] {
                jobs.long.push(jobs.shell(LONG_JOB));
                jobs.holder(waiters);
            }
            jobs
        };
        let mut load = Self(tags.iter().map(start).collect());
        load.start_short_jobs();
        load.assert_flows();
        load
    }

    pub fn start_short_jobs(&mut self) {
        for jobs in &mut self.0 {
            jobs.short = vec![jobs.shell(SHORT_JOBS), jobs.shell(SHORT_JOBS)];
        }
    }

    pub fn finish_short_jobs(&mut self) {
        for jobs in &mut self.0 {
            let stop = jobs.folder.path().join("stop");
            fs::write(&stop, "").unwrap();
            jobs.short.drain(..).for_each(|mut shell| shell.finish());
            fs::remove_file(stop).unwrap();
        }
    }

    /// Asserts that no job has been lost, and that new ones are granted.
    pub fn assert_flows(&mut self) {
        self.0.iter_mut().for_each(Jobs::take_turns);
    }

    /// Whether a job could not start, since its server was out of reach.
    pub fn turned_a_job_away(&self) -> bool {
        self.0.iter().any(|jobs| jobs.folder.path().join("turned-away").exists())
    }

    /// Asserts that the holders still refresh, that the waiters get their turn, and that all succeed.
    pub fn finish(mut self) {
        let leases = Vec::from_iter(self.0.iter_mut().map(|jobs| jobs.holder(1)));
        self.assert_flows();
        self.finish_short_jobs();
        for (jobs, lease) in self.0.iter_mut().zip(leases) {
            wait_until("the holder refreshes", || {
                jobs.holder(1)["expires_at"] != lease["expires_at"]
            });
            jobs.long.iter_mut().for_each(Shell::finish);
        }
    }
}
