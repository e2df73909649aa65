use std::process::ExitCode;
use std::thread;

use chaos::{Settings, Topology};
use clap::Parser;

/// Injects faults into real deployments on loopback, and checks what their clients saw.
#[derive(Parser)]
struct Arguments {
    /// The topologies to run, side by side
    #[arg(long, value_delimiter = ',', default_value = "sentinel,cluster")]
    on: Vec<Topology>,
    #[command(flatten)]
    settings: Settings,
}

fn main() -> ExitCode {
    let Arguments { on, settings } = &Arguments::parse();
    let reports: Vec<_> = thread::scope(|scope| {
        let runs: Vec<_> = on
            .iter()
            .map(|&topology| scope.spawn(move || chaos::run(topology, settings)))
            .collect();
        runs.into_iter().map(|run| run.join().expect("the deployment starts")).collect()
    });
    reports.iter().for_each(|report| println!("\n{report}"));
    let passed = reports.iter().all(|report| report.violations.is_empty());
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
