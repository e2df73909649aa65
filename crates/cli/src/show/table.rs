//! Tables for people.

use std::fmt::Display;
use std::io::Write;

use redis_semaphore_client::{BStr, BString, Details, Status};
use tabwriter::TabWriter;

use super::text::shown;
use super::time::{age, grace_period, rounded, time_left};

pub fn details(name: &BStr, details: &Details) -> String {
    let Details { status, leases, queue, server_time: now, .. } = details;
    let holders = leases.iter().map(|lease| {
        [
            shown(&lease.owner),
            lease.permits.to_string(),
            or_dash(lease.slot),
            or_dash(lease.token),
            or_dash(age(lease, *now).map(rounded)),
            time_left(lease, *now).map_or("forever".into(), rounded)
                + if lease.revoked { " (revoked)" } else { "" },
        ]
    });
    let waiters = queue.iter().zip(1..).map(|(waiter, place)| {
        [
            shown(&waiter.owner),
            waiter.permits.to_string(),
            u32::to_string(&place),
            waiter.priority.to_string(),
            rounded(waiter.waited),
        ]
    });
    let holder_columns = ["HOLDER", "PERMITS", "SLOT", "TOKEN", "AGE", "LEFT"];
    let waiter_columns = ["WAITER", "PERMITS", "PLACE", "PRIORITY", "WAITED"];
    format!(
        "{}: {}\n{}{}",
        shown(name),
        summary(status),
        section(holder_columns, holders.collect(), status.holders),
        section(waiter_columns, waiters.collect(), status.waiters.unwrap_or(0)),
    )
}

pub fn list(semaphores: &[(BString, Status)]) -> String {
    let rows = semaphores.iter().map(|(name, status)| {
        [
            shown(name),
            or_dash(status.limit) + if status.limit_is_set { " (set)" } else { "" },
            status.used.to_string(),
            status.holders.to_string(),
            or_dash(status.waiters),
        ]
    });
    table(["NAME", "LIMIT", "USED", "HOLDERS", "WAITERS"], rows)
}

fn summary(status: &Status) -> String {
    let mut parts = vec![match (status.limit, status.limit_is_set) {
        (Some(limit), true) => format!("{} of {limit} in use (set limit)", status.used),
        (Some(limit), false) => format!("{} of {limit} in use", status.used),
        (None, _) => format!("{} in use", status.used),
    }];
    parts.push(match status.waiters {
        Some(waiters) => format!("{waiters} waiting"),
        None => "queue unknown on a replica".into(),
    });
    if !status.grace.is_zero() {
        parts.push(grace_period(status.grace, status.grace_reason.as_deref()));
    }
    parts.join(", ")
}

fn section<const N: usize>(columns: [&str; N], rows: Vec<[String; N]>, total: u64) -> String {
    match (rows.len(), total.saturating_sub(rows.len() as u64)) {
        (0, _) => String::new(),
        (_, 0) => format!("\n{}", table(columns, rows)),
        (_, more) => format!("\n{}and {more} more (see --count)\n", table(columns, rows)),
    }
}

fn table<const N: usize>(
    columns: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut writer = TabWriter::new(Vec::new());
    for row in [columns.map(String::from)].into_iter().chain(rows) {
        writeln!(writer, "{}", row.join("\t")).expect("it writes to memory");
    }
    String::from_utf8_lossy(&writer.into_inner().expect("it writes to memory")).into_owned()
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
