use std::env;
use std::path::PathBuf;
use std::time::Duration;

use humantime::parse_duration;

use crate::Fault;

#[derive(clap::Parser, Clone, Debug)]
pub struct Settings {
    /// Fixes the faults and the clients' choices
    #[arg(long, default_value_t = rand::random(), hide_default_value = true)]
    pub seed: u64,
    /// Faults for each deployment [default: each kind once]
    #[arg(long)]
    pub faults: Option<usize>,
    /// Inject only these kinds
    #[arg(long, value_delimiter = ',')]
    pub only: Vec<Fault>,
    /// The longest lease that a client takes
    #[arg(long, default_value = "5s", value_parser = parse_duration)]
    pub lease: Duration,
    /// The servers' semaphore.failover-grace [default: the longest lease]
    #[arg(long, value_parser = parse_duration)]
    pub grace: Option<Duration>,
    /// The servers' setting of that name
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(..=1))]
    pub min_replicas_to_write: u8,
    /// How long the clients work undisturbed before each fault
    #[arg(long, default_value = "2s", value_parser = parse_duration)]
    pub calm: Duration,
    /// Where a failed run leaves a folder with its history and logs
    #[arg(long, default_value_os_t = env::temp_dir())]
    pub keep_in: PathBuf,
}

impl Settings {
    pub(crate) fn lease_ms(&self) -> i64 {
        self.lease.as_millis() as i64
    }

    pub(crate) fn grace_ms(&self) -> i64 {
        self.grace.unwrap_or(self.lease).as_millis() as i64
    }
}
