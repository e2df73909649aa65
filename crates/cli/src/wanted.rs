//! The semaphores that `run` takes. Their options go by position, which clap's derive can't say.

use std::ffi::OsString;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{ArgAction, ArgMatches, Args, Command, Error, FromArgMatches, value_parser};

/// As many as the server takes in one wait.
pub const MOST_NAMES: usize = 16;

/// The first semaphore, and one for each `--and`.
pub struct Wanted(pub Vec<Want>);

pub struct Want {
    pub name: OsString,
    pub limit: u64,
    pub permits: u64,
    pub slot: bool,
    /// It is a rate, and takes no lease.
    pub window: Option<Duration>,
}

#[derive(Args)]
struct RawOptions {
    /// The semaphore; in a cluster with a hash tag, as in '{backup}'
    name: OsString,
    /// How many permits may be in use at once; a set limit overrides it [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    limit: Vec<u64>,
    /// How many permits to take [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(0..))]
    permits: Vec<u64>,
    /// Take a number for each permit, from 0, that no other holder has
    #[arg(long, action = ArgAction::Append, num_args = 0, default_missing_value = "true")]
    slot: Vec<bool>,
    /// Make it a rate: take no lease, and let at most --limit permits start in any such time
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    window: Vec<Duration>,
    /// Take this name too, all or none; --limit, --permits, --slot and --window after it are its own
    #[arg(long, value_name = "NAME")]
    and: Vec<OsString>,
}

impl FromArgMatches for Wanted {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let RawOptions { name, limit, permits, slot, window, and } =
            RawOptions::from_arg_matches(matches)?;
        let names = Vec::from_iter([name].into_iter().chain(and));
        if names.len() > MOST_NAMES {
            return Err(mistake(format!("a run takes at most {MOST_NAMES} semaphores")));
        }
        if (1..names.len()).any(|later| names[..later].contains(&names[later])) {
            return Err(mistake("a semaphore is named twice; use --permits to take more".into()));
        }
        let limit = for_each_name(matches, "limit", limit)?;
        let permits = for_each_name(matches, "permits", permits)?;
        let slot = for_each_name(matches, "slot", slot)?;
        let window = for_each_name(matches, "window", window)?;
        let want = |(place, name): (usize, _)| Want {
            name,
            limit: limit[place].unwrap_or(1),
            permits: permits[place].unwrap_or(1),
            slot: slot[place].is_some(),
            window: window[place],
        };
        Ok(Self(names.into_iter().enumerate().map(want).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(|wanted| *self = wanted)
    }
}

impl Args for Wanted {
    fn augment_args(command: Command) -> Command {
        RawOptions::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        RawOptions::augment_args_for_update(command)
    }
}

/// Gives each of an option's values to the name that it follows.
fn for_each_name<T: Copy>(
    matches: &ArgMatches,
    option: &str,
    values: Vec<T>,
) -> Result<[Option<T>; MOST_NAMES], Error> {
    let positions = |option| matches.indices_of(option).into_iter().flatten();
    let mut given = [None; MOST_NAMES];
    for (position, value) in positions(option).zip(values) {
        let place = positions("and").filter(|&and| and < position).count();
        if given[place].replace(value).is_some() {
            return Err(mistake(format!("--{option} is given twice for one semaphore")));
        }
    }
    Ok(given)
}

fn mistake(message: String) -> Error {
    Error::raw(ErrorKind::ArgumentConflict, message)
}
