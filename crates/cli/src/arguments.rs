//! The command line.

use std::ffi::OsString;
use std::net::{SocketAddr, ToSocketAddrs};
use std::num::ParseIntError;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueHint, value_parser};
use humantime::parse_duration;

use crate::failure::TRY_LATER;
use crate::wanted::Wanted;

/// Unlike `REDIS_URL`, which a job may need for itself, this is kept from the command that `run` starts.
pub const URL_VARIABLE: &str = "REDIS_SEM_URL";

const RUN_STATUSES: &str = "\
The command gets SEM_NAME, SEM_OWNER, SEM_TOKEN and, with --slot, SEM_SLOT and SEM_SLOTS.
Those of further semaphores end in _2, _3 and so on.

Exit status: the command's own, or
  75  not acquired      69  server unreachable    126  command can't be run
  76  lease lost        64  bad usage             127  command not found
  70  any other error";

/// Runs commands under a distributed semaphore, and shows who holds and who waits.
#[derive(Parser)]
#[command(name = "redis-sem", version)]
pub struct Arguments {
    /// A server, a cluster node, or a Sentinel with ?sentinel=SERVICE [default: REDIS_URL, or else
    /// redis://127.0.0.1:6379]
    #[arg(long, short, global = true, env = URL_VARIABLE, hide_env_values = true)]
    #[arg(value_hint = ValueHint::Url)]
    pub url: Option<String>,
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Subcommand)]
pub enum Action {
    /// Run a command while holding a lease
    #[command(after_help = RUN_STATUSES)]
    Run(Run),
    /// Take a lease, print its owner, and leave it held
    Acquire(Acquire),
    /// Restart a lease that `acquire` took; exits with 76 if it is lost
    Refresh {
        /// The semaphore
        name: OsString,
        /// The owner, as `acquire` printed it
        owner: OsString,
        /// The lease's new length [default: the one that it has]
        #[arg(long, value_name = "TIME", value_parser = parse_lease_length)]
        ttl: Option<Duration>,
    },
    /// Show who holds a semaphore and who waits
    Status(Status),
    /// List semaphores
    List(List),
    /// Set a lasting limit, over every caller's own
    Limit {
        /// The semaphore
        name: OsString,
        /// The limit (0 pauses), +N or -N to change it, or "none" to remove it
        #[arg(value_name = "N", allow_negative_numbers = true)]
        change: LimitChange,
        /// Set or remove this group's limit, in place of the semaphore's
        #[arg(long, value_name = "ID", value_parser = id())]
        group: Option<OsString>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Grant nothing for a time, and then resume by itself
    Pause {
        /// The semaphore or the rate
        name: OsString,
        /// How long, as in 30s, or "off" to end a pause; a time never shortens one
        #[arg(value_name = "TIME")]
        length: PauseLength,
        /// Pause only this group
        #[arg(long, value_name = "ID", value_parser = id())]
        group: Option<OsString>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// End one owner's lease or wait
    Release {
        /// The semaphore
        name: OsString,
        /// The owner, as `status` shows it
        owner: OsString,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Ask a holder to stop, and let nobody in until it has
    Revoke {
        /// The semaphore
        name: OsString,
        /// The owner, as `status` shows it
        owner: OsString,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Ask a holder to stop, and wait until it has
    Evict {
        /// The semaphore
        name: OsString,
        /// The owner, as `status` shows it
        owner: OsString,
        /// Give up after waiting this long, as in 5m
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
    /// Pause a semaphore, and wait until nobody holds it
    Drain {
        /// The semaphore
        name: OsString,
        /// Give up after waiting this long, as in 5m
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
    /// End every lease and every wait
    Reset {
        /// The semaphore
        name: OsString,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// End the grace periods of every primary; safe only if no earlier holder is at work
    Endgrace {
        /// Only those of this primary
        #[arg(long, value_name = "HOST:PORT")]
        node: Option<String>,
    },
    /// Show the semaphores with the longest waits and the oldest leases, live
    Top(Top),
    /// Serve Prometheus metrics
    Exporter(Exporter),
    /// Check every node; exits with 1 if anything is broken or unsafe
    Doctor(Doctor),
    /// Wait until every node is up and in sync, and every primary grants
    Ready(Ready),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man {
        /// It is created if need be
        folder: PathBuf,
    },
}

// What `run` and `acquire` share.
#[derive(Args)]
pub struct Wait {
    #[command(flatten)]
    pub wanted: Wanted,
    /// The job's tenant; waiting groups take turns
    #[arg(long, value_name = "ID", value_parser = id())]
    pub group: Option<OsString>,
    /// How many of its permits the group may use at once; a set limit overrides it
    #[arg(long, value_name = "N", requires = "group", value_parser = value_parser!(u64).range(1..))]
    pub group_limit: Option<u64>,
    /// The group's share while others wait too [default: 1]
    #[arg(long, value_name = "N", requires = "group", value_parser = value_parser!(u32).range(1..=1000))]
    pub group_weight: Option<u32>,
    /// Give up at once if this many of the group wait already
    #[arg(long, value_name = "N")]
    pub max_waiters: Option<u64>,
    /// Give up after waiting this long, as in 5m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// Give up at once if the semaphore is busy
    #[arg(long, conflicts_with = "timeout")]
    pub no_wait: bool,
    /// Higher is served first
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    pub priority: i32,
    /// Queue as though it had already waited this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub seniority: Option<Duration>,
    /// What the job is; it becomes the end of the owner's id, which `status` shows
    #[arg(long, value_name = "TEXT", value_parser = label())]
    pub label: Option<OsString>,
    /// Show no progress, and don't say that the semaphore is busy
    #[arg(long, short)]
    pub quiet: bool,
    /// The exit status if the semaphore is busy
    #[arg(long, short = 'E', value_name = "N", default_value_t = TRY_LATER)]
    pub conflict_exit_code: u8,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub wait: Wait,
    /// How long the lease outlives a crash [default: the server's, 30s unless changed]
    #[arg(long, value_name = "TIME", value_parser = parse_lease_length)]
    pub ttl: Option<Duration>,
    /// The time from SIGTERM to SIGKILL, up to a third of the TTL [default: a sixth]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub kill_after: Option<Duration>,
    /// Keep others out until this long after the grant, even if the command or its machine ends sooner
    #[arg(long, value_name = "TIME", value_parser = parse_lease_length)]
    pub hold_at_least: Option<Duration>,
    /// The program and its arguments, after --; no shell reads them
    #[arg(last = true, required = true, value_hint = ValueHint::CommandName)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Acquire {
    #[command(flatten)]
    pub wait: Wait,
    /// How long the lease lasts; nothing but `refresh` extends it
    #[arg(long, value_name = "TIME", value_parser = parse_lease_length, required_unless_present = "window")]
    pub ttl: Option<Duration>,
    /// The lease's id, such as the pipeline's; an owner that holds already is granted again
    #[arg(long, value_name = "ID", conflicts_with = "label", value_parser = id())]
    pub owner: Option<OsString>,
    /// Print JSON, with the token and slots
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Top {
    /// The most semaphores to show
    #[arg(long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = value_parser!(u32).range(1..=10_000))]
    pub count: u32,
    /// Also show the semaphores that somebody has held for this long
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = parse_duration)]
    pub held: Duration,
    /// Show them once, and exit
    #[arg(long)]
    pub once: bool,
    /// Print JSON, one object a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Exporter {
    /// Semaphores to report even while nobody waits for them
    #[arg(value_name = "NAME")]
    pub names: Vec<OsString>,
    /// Where to serve /metrics; whoever can connect may read them
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9736")]
    #[arg(value_parser = parse_listening_address)]
    pub listen: SocketAddr,
    /// Also report the semaphores that somebody has held for this long
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = parse_duration)]
    pub held: Duration,
    #[command(flatten)]
    pub probe: Probe,
    /// The most semaphores with waiters, and as many with old leases, to report from each node
    #[arg(long, value_name = "N", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u32).range(1..=10_000))]
    pub count: u32,
}

#[derive(Args)]
pub struct Probe {
    /// The start of the name on which each primary is asked for a trial lease
    #[arg(long = "probe", value_name = "PREFIX", default_value = redis_semaphore_client::PROBE_PREFIX)]
    pub prefix: String,
}

#[derive(Args)]
pub struct Ready {
    /// Wait only until every primary grants, though other nodes may be down
    #[arg(long)]
    pub degraded: bool,
    /// Also wait until this node has joined
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "degraded")]
    pub node: Option<String>,
    /// Give up after this long, and exit with 75
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    pub timeout: Duration,
    #[command(flatten)]
    pub probe: Probe,
}

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    pub probe: Probe,
    /// Semaphores whose keys the user must be allowed
    #[arg(value_name = "NAME")]
    pub names: Vec<OsString>,
    /// Check this ACL user's permissions, in place of those of the URL's user
    #[arg(long)]
    pub user: Option<String>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Status {
    /// The semaphore
    pub name: OsString,
    /// Show only this group's limit and use
    #[arg(long, value_name = "ID", value_parser = id())]
    pub group: Option<OsString>,
    /// Show it again every second
    #[arg(long)]
    pub watch: bool,
    /// The most holders, and the most waiters, to show
    #[arg(long, value_name = "N", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u32).range(1..=10_000))]
    pub count: u32,
    /// Print JSON, one object a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct List {
    /// A pattern as for SCAN, such as 'semaphore:*'
    #[arg(default_value = "*")]
    pub pattern: OsString,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Print metrics for a Prometheus textfile collector
    #[arg(long, conflicts_with = "json")]
    pub prometheus: bool,
}

#[derive(Clone, Copy)]
pub enum LimitChange {
    Set(u64),
    Add(i64),
    Unset,
}

impl FromStr for LimitChange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let change: Result<_, ParseIntError> = if text.eq_ignore_ascii_case("none") {
            Ok(Self::Unset)
        } else if text.starts_with(['+', '-']) {
            text.parse().map(Self::Add)
        } else {
            text.parse().map(Self::Set)
        };
        change.map_err(|_| "it takes a whole number, +N, -N or \"none\"".into())
    }
}

/// None ends a pause.
#[derive(Clone, Copy)]
pub struct PauseLength(pub Option<Duration>);

impl FromStr for PauseLength {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match parse_duration(text) {
            _ if text.eq_ignore_ascii_case("off") => Ok(Self(None)),
            Ok(length) => Ok(Self(Some(length))),
            Err(error) => Err(format!("it takes a time such as 30s, or \"off\" ({error})")),
        }
    }
}

/// An empty one is most likely an unset shell variable.
fn id() -> impl TypedValueParser<Value = OsString> {
    OsStringValueParser::new().try_map(|id| match id.len() {
        1..=512 => Ok(id),
        _ => Err("an id takes 1 to 512 bytes"),
    })
}

/// An owner's id takes 512 bytes, and the host's name and the rest need their part.
fn label() -> impl TypedValueParser<Value = OsString> {
    OsStringValueParser::new().try_map(|label| match label.len() {
        0..=400 => Ok(label),
        _ => Err("a label takes at most 400 bytes"),
    })
}

fn parse_listening_address(text: &str) -> Result<SocketAddr, &'static str> {
    let first = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    first.ok_or("it takes HOST:PORT, such as 127.0.0.1:9736, or 0.0.0.0:9736 for every interface")
}

fn parse_lease_length(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(3650 * 24 * 3600);
    let length = parse_duration(text).map_err(|error| error.to_string())?;
    if length <= LONGEST { Ok(length) } else { Err("a lease lasts at most 3650 days".into()) }
}
