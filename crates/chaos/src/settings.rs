use std::env;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;
use humantime::parse_duration;

use crate::fault::Fault;

/// What the module's default grace period adds to the default TTL.
const GRACE_MARGIN_MS: i64 = 5000;

#[derive(clap::Parser, Clone, Debug)]
pub struct Settings {
    /// Fixes the faults and the clients' choices
    #[arg(long, default_value_t = rand::random(), hide_default_value = true)]
    pub seed: u64,
    /// Faults for each topology [default: each kind once]
    #[arg(long)]
    pub faults: Option<usize>,
    /// Inject only these kinds
    #[arg(long, value_delimiter = ',')]
    pub only: Vec<Fault>,
    /// How many deployments of each topology share the faults, side by side
    #[arg(long, default_value = "4")]
    pub at_once: NonZeroUsize,
    /// The servers' semaphore.default-ttl, which their grace period follows
    #[arg(long, default_value = "3s", value_parser = parse_ttl)]
    pub default_ttl: Duration,
    /// The servers' semaphore.confirm
    #[arg(long, default_value = "long")]
    pub confirm: Confirm,
    /// The Sentinels' down-after-milliseconds
    #[arg(long, default_value = "1s", value_parser = parse_duration)]
    pub down_after: Duration,
    /// The replicas of each primary [default: 1 to 3 under Sentinel, and 1 or 2 in a cluster]
    #[arg(long, value_parser = value_parser!(u8).range(1..))]
    pub replicas: Option<u8>,
    /// How many Sentinels there are [default: 1, 3 or 5]
    #[arg(long, value_parser = value_parser!(u8).range(1..))]
    pub sentinels: Option<u8>,
    /// The Sentinels' quorum, or all of them if they are fewer [default: a majority or more]
    #[arg(long, requires = "sentinels", value_parser = value_parser!(u8).range(1..))]
    pub quorum: Option<u8>,
    /// How often each Sentinel says hello. Under 400ms only safety is promised [default: 2s, 1s or 500ms]
    #[arg(long, value_parser = parse_duration)]
    pub hello: Option<Duration>,
    /// A cluster's primaries. Two can't replace each other, so some faults are left out [default: 2 or 3]
    #[arg(long, value_parser = value_parser!(u8).range(2..))]
    pub shards: Option<u8>,
    /// The longest job on a mutex. Shorter jobs mean more grants, and more CPU
    #[arg(long, default_value = "100ms", value_parser = parse_duration)]
    pub job: Duration,
    /// How long the clients work undisturbed before each fault
    #[arg(long, default_value = "500ms", value_parser = parse_duration)]
    pub calm: Duration,
    /// Run the module's debug build without this guard, to see the checker fail
    #[arg(long)]
    pub unguarded: Option<Guard>,
    /// Where a failed trial leaves a folder with its history and logs
    #[arg(long, default_value_os_t = env::temp_dir())]
    pub keep_in: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Confirm {
    Long,
    /// A crash or a partition must then be followed by no grace period
    All,
    /// Before each fault, each server gets either at random
    Changing,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Guard {
    /// A primary never doubts its role
    PrimaryLease,
    /// Long leases are answered without the replicas
    Confirmation,
    /// Long leases aren't restored after a restart
    Journal,
    /// A start without a record of a clean stop has no grace period
    FirstStart,
    /// A clean stop is believed, whether or not its data was loaded
    SavedData,
    /// A grace period doesn't follow a slot
    SlotGrace,
    /// Steps of the clock are ignored
    Clock,
    /// A planned switch drops what was left of the old primary's grace period
    Handover,
}

impl Settings {
    pub(crate) fn ttl_ms(&self) -> i64 {
        self.default_ttl.as_millis() as i64
    }

    pub(crate) fn grace_ms(&self) -> i64 {
        self.ttl_ms() + GRACE_MARGIN_MS
    }
}

/// A shorter lease would lapse in a pause that the module is allowed, and a longer grace period
/// would outlast the harness's timeout.
fn parse_ttl(text: &str) -> Result<Duration, String> {
    let ttl = parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_secs(3)..=Duration::from_secs(30);
    allowed.contains(&ttl).then_some(ttl).ok_or("it must be from 3s to 30s".into())
}
