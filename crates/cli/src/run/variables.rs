//! What the command is told of its leases.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use redis_semaphore_client::Permit;

use crate::wanted::MOST_NAMES;

pub fn set(command: &mut Command, permit: &Permit) {
    // An outer `run` may have set any of them.
    for place in 1..=MOST_NAMES {
        for stem in ["NAME", "TOKEN", "SLOT", "SLOTS"] {
            command.env_remove(variable(stem, place));
        }
    }
    command.env("SEM_OWNER", OsStr::from_bytes(permit.owner()));
    for (share, place) in permit.shares().iter().zip(1..) {
        command.env(variable("NAME", place), OsStr::from_bytes(share.name()));
        command.env(variable("TOKEN", place), share.token().to_string());
        let slots = Vec::from_iter(share.slots().iter().map(u64::to_string));
        if let Some(first) = slots.first() {
            command.env(variable("SLOT", place), first);
            command.env(variable("SLOTS", place), slots.join(","));
        }
    }
}

fn variable(stem: &str, place: usize) -> String {
    if place == 1 { format!("SEM_{stem}") } else { format!("SEM_{stem}_{place}") }
}
