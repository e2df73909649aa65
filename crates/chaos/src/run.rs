//! One run, from starting the servers to the verdict.

use std::collections::HashSet;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use itertools::Itertools;
use rand::SeedableRng;
use rand::rngs::StdRng;
use tempfile::TempDir;
use testbed::{PATIENCE, wait_until};

use crate::checker::check;
use crate::client::Client;
use crate::deployment::Deployment;
use crate::history::{History, Micros, Remains, Semaphore, now};
use crate::nemesis::Nemesis;
use crate::route::{Directory, Route};
use crate::workload::{self, Worker};
use crate::{Evidence, Fault, Settings, Topology, Violation};

/// How long a settled deployment has to grant again, and to fall idle at the end.
const DEADLINE: Duration = Duration::from_secs(30);
const VIOLATIONS_SHOWN: usize = 10;

pub struct Report {
    pub topology: Topology,
    pub seed: u64,
    pub took: Duration,
    pub evidence: Evidence,
    pub violations: Vec<Violation>,
    /// After a violation: the folder with `history.json` and the servers' logs.
    pub kept: Option<PathBuf>,
}

pub fn run(topology: Topology, settings: &Settings) -> Report {
    println!("{topology:?}: seed {}", settings.seed);
    let started = Instant::now();
    let mut deployment = Deployment::start(topology, settings);
    let roles = workload::roles(settings.lease_ms());
    let busy: Vec<_> = roles.iter().map(|role| Arc::clone(&role.semaphore)).unique().collect();
    let history = Mutex::new(History { busy: busy.clone(), ..History::default() });
    let stage = Stage { settings, directory: deployment.directory(), busy, history };
    let mut random = StdRng::seed_from_u64(settings.seed);
    let stop = AtomicBool::new(false);

    let mut broke_off = attempt(|| {
        thread::scope(|scope| {
            for (index, role) in roles.iter().enumerate() {
                let client = stage.client(format!("c{index}"), role.timeout);
                let random = StdRng::from_rng(&mut random);
                let worker = Worker { role, client, random, stop: &stop };
                scope.spawn(|| worker.run());
            }
            let broke_off = attempt(|| stage.inject_faults(topology, &mut deployment, random));
            stop.store(true, Ordering::Relaxed);
            if let Some(reason) = broke_off {
                panic::resume_unwind(Box::new(reason));
            }
        });
        stage.record_remains();
    });
    let logs: Vec<_> = deployment.servers().iter().map(|node| (node.port(), node.log())).collect();
    // The harness objects here if a server crashed or the module panicked.
    broke_off = attempt(|| drop(deployment)).or(broke_off);

    let history = stage.history.into_inner().unwrap();
    let violations: Vec<_> =
        broke_off.map(Violation::BrokeOff).into_iter().chain(check(&history)).collect();
    let kept = (!violations.is_empty())
        .then(|| keep(settings, &history, &logs).expect("the history can be written"));
    let (evidence, took) = (Evidence::gather(&history), started.elapsed());
    Report { topology, seed: settings.seed, took, evidence, violations, kept }
}

/// What the clients and the nemesis share.
struct Stage<'a> {
    settings: &'a Settings,
    directory: Directory,
    busy: Vec<Arc<Semaphore>>,
    history: Mutex<History>,
}

impl Stage<'_> {
    fn client(&self, name: String, timeout: Duration) -> Client<'_> {
        Client::new(name, Route::new(self.directory.clone(), timeout), &self.history)
    }

    fn inject_faults(&self, topology: Topology, deployment: &mut Deployment, mut random: StdRng) {
        let schedule = Fault::schedule(topology, self.settings, &mut random);
        for (number, &fault) in (1..).zip(&schedule) {
            thread::sleep(self.settings.calm);
            println!("{topology:?}: fault {number} of {}: {fault:?}", schedule.len());
            let (client, random) =
                (self.client("witness".into(), PATIENCE), StdRng::from_rng(&mut random));
            let mut episode =
                Nemesis::aim(fault, deployment, self.settings, &self.busy, client, random).strike();
            self.await_grants_since(episode.healed);
            episode.ended = now();
            self.history.lock().unwrap().episodes.push(episode);
        }
    }

    fn await_grants_since(&self, since: Micros) {
        let mut idle: HashSet<_> = self.busy.iter().collect();
        let mut seen = 0;
        allow_time_for(|| {
            let grants = &self.history.lock().unwrap().grants;
            for grant in grants[seen..].iter().filter(|grant| grant.not_before >= since) {
                idle.remove(&grant.semaphore);
            }
            seen = grants.len();
            idle.is_empty()
        });
    }

    fn record_remains(&self) {
        for Semaphore { name, .. } in self.busy.iter().map(|semaphore| &**semaphore) {
            let mut client = self.client("inspector".into(), PATIENCE);
            allow_time_for(|| {
                let status = client.call(&format!("SEM.STATUS {name}"));
                // A replica can't count waiters.
                let Some(status) = status.filter(|status| !status.reply["waiters"].is_nil()) else {
                    client.route.hang_up();
                    return false;
                };
                let [used, holders, waiters] =
                    ["used", "holders", "waiters"].map(|field| status.reply[field].int());
                let remains = Remains { used, holders, waiters };
                self.history.lock().unwrap().remains.insert(name.clone(), remains.clone());
                remains == Remains::default()
            });
        }
    }
}

/// Waits for the condition or the deadline. Which came first is for the checker to find.
fn allow_time_for(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    wait_until("the deadline passes", || condition() || started.elapsed() > DEADLINE);
}

/// The harness panics when it gives up. This gives the reason, so that the history is still kept.
fn attempt(action: impl FnOnce()) -> Option<String> {
    let payload = panic::catch_unwind(AssertUnwindSafe(action)).err()?;
    Some(payload.downcast::<String>().map_or("see the panic above".into(), |reason| *reason))
}

fn keep(settings: &Settings, history: &History, logs: &[(u16, String)]) -> io::Result<PathBuf> {
    fs::create_dir_all(&settings.keep_in)?;
    let prefix = format!("chaos-{}-", settings.seed);
    let folder = TempDir::with_prefix_in(prefix, &settings.keep_in)?.keep();
    for (port, log) in logs {
        fs::write(folder.join(format!("{port}.log")), log)?;
    }
    let mut file = BufWriter::new(File::create(folder.join("history.json"))?);
    serde_json::to_writer(&mut file, history)?;
    file.flush()?;
    Ok(folder)
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{:?}, seed {}, {} s", self.topology, self.seed, self.took.as_secs())?;
        write!(out, "{}\nviolations: {}", self.evidence, self.violations.len())?;
        for violation in self.violations.iter().take(VIOLATIONS_SHOWN) {
            write!(out, "\n  {violation}")?;
        }
        self.kept.iter().try_for_each(|kept| write!(out, "\nhistory and logs: {}", kept.display()))
    }
}
