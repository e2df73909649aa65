//! One deployment, from starting its servers to the verdict.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::rngs::StdRng;
use tempfile::TempDir;

use crate::checker::{Violation, check};
use crate::client::{Client, SHORT_TIMEOUT};
use crate::context::Context;
use crate::deployment::{Deployment, poll};
use crate::fault::Fault;
use crate::history::{FinalState, History, now};
use crate::nemesis::{Nemesis, StopOnDrop};
use crate::operator::Operator;
use crate::rates::RateWorker;
use crate::settings::Settings;
use crate::shape::Shape;
use crate::shipped::ShippedWorker;
use crate::watchers::record_stalls;
use crate::workload::{Worker, Workload, workloads};

/// How long a settled deployment has to grant again, and to fall idle at the end.
const DEADLINE: Duration = Duration::from_secs(45);

pub struct Verdict {
    pub history: History,
    pub violations: Vec<Violation>,
    /// After a violation: the folder with `history.json` and the servers' logs.
    pub kept: Option<PathBuf>,
}

pub fn trial(shape: Shape, settings: &Settings, faults: &[Fault], seed: u64) -> Verdict {
    let mut deployment = Deployment::start(shape, settings);
    let workloads = workloads(settings);
    let busy = workloads.iter().map(|workload| Arc::clone(&workload.semaphore)).collect();
    let history = History { busy, ..History::default() };
    let context = Context::new(settings.clone(), shape, deployment.directory(), history);
    let mut random = StdRng::seed_from_u64(seed);

    let mut broke_off = attempt(|| {
        let mut seeds = StdRng::from_rng(&mut random);
        let nemesis = Nemesis::new(&mut deployment, &context, StdRng::from_rng(&mut random));
        under_load(&context, &workloads, &mut seeds, || inject(nemesis, &context, faults));
        workloads
            .iter()
            .for_each(|workload| record_final_state(operator(&context, workload, &mut seeds)));
    });
    let logs: Vec<_> = deployment.servers().iter().map(|node| (node.port(), node.log())).collect();
    // The harness objects here if a server crashed or the module panicked.
    broke_off = attempt(|| drop(deployment)).or(broke_off);

    let history = mem::take(&mut *context.history());
    let violations: Vec<_> =
        broke_off.map(Violation::BrokeOff).into_iter().chain(check(&history)).collect();
    let kept = (!violations.is_empty())
        .then(|| keep(settings, &history, &logs).expect("the history can be written"));
    Verdict { history, violations, kept }
}

fn under_load(
    context: &Context,
    workloads: &[Workload],
    seeds: &mut StdRng,
    action: impl FnOnce(),
) {
    let stop = &AtomicBool::new(false);
    thread::scope(|scope| {
        let _stopper = StopOnDrop(stop);
        scope.spawn(|| record_stalls(context, stop));
        for workload in workloads {
            let mut operator = operator(context, workload, seeds);
            scope.spawn(move || operator.run(stop));
            for number in 0..workload.clients {
                let worker = Worker::new(context, workload, number, StdRng::from_rng(seeds));
                scope.spawn(|| worker.run(stop));
            }
            let worker = ShippedWorker::new(context, workload, StdRng::from_rng(seeds));
            scope.spawn(|| worker.run(stop));
        }
        let settings = &context.settings;
        for (name, window_ms) in
            [("{a}:quota", settings.grace_ms() + 4000), ("{c}:rate", settings.ttl_ms())]
        {
            let worker = RateWorker { context, name, window_ms, random: StdRng::from_rng(seeds) };
            scope.spawn(|| worker.run(stop));
        }
        action();
    });
}

fn operator<'a>(context: &'a Context, workload: &'a Workload, seeds: &mut StdRng) -> Operator<'a> {
    let (client, random) = (Client::new(context, SHORT_TIMEOUT), StdRng::from_rng(seeds));
    Operator { name: &workload.semaphore.name, client, random }
}

fn inject(mut nemesis: Nemesis, context: &Context, faults: &[Fault]) {
    let busy = context.history().busy.clone();
    for &fault in faults {
        thread::sleep(context.settings.calm);
        let mut episode = nemesis.inject(fault);
        allow_time_for(|| {
            let latest = context.latest_grants();
            busy.iter().all(|semaphore| latest.get(&semaphore.name) >= Some(&episode.healed))
        });
        episode.ended = now();
        context.history().episodes.push(episode);
    }
    nemesis.release_old_canaries(0);
}

fn record_final_state(mut operator: Operator) {
    allow_time_for(|| {
        let Some(final_state) = operator.inspect() else { return false };
        operator
            .client
            .context
            .history()
            .final_states
            .insert(operator.name.into(), final_state.clone());
        final_state == FinalState::default()
    });
}

/// Waits for the condition or the deadline. Which came first is for the checker to find.
fn allow_time_for(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    poll("the deadline passes", || condition() || started.elapsed() > DEADLINE);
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
