//! Tables for people.

use std::fmt::Display;
use std::io::Write;

use redis_semaphore_client::{BStr, BString, Details, GroupStatus, Status, Waiter};
use tabwriter::TabWriter;

use super::Overview;
use super::text::{harmless, shown};
use super::time::{age, grace_period, rounded, rounded_up, time_left};

pub fn details(name: &BStr, details: &Details) -> String {
    let Details { status, leases, queue, groups, server_time: now, .. } = details;
    let group_of = |id: &Option<BString>| or_dash(id.as_ref().map(|id| shown(id)));
    let holders = leases.iter().map(|lease| {
        [
            shown(&lease.owner),
            lease.permits.to_string(),
            or_dash(lease.slots.iter().map(u64::to_string).reduce(|all, slot| all + "," + &slot)),
            or_dash(lease.token),
            or_dash(age(lease, *now).map(rounded)),
            time_left(lease, *now).map_or("forever".into(), rounded)
                + if lease.revoked { " (revoked)" } else { "" },
            group_of(&lease.group),
        ]
    });
    let waiters = queue.iter().zip(1..).map(|(waiter, place)| {
        [
            shown(&waiter.owner),
            waiter.permits.to_string(),
            u32::to_string(&place),
            waiter.priority.to_string(),
            rounded(waiter.waited),
            or_dash(waiter.limit),
            hindrance(name, waiter),
            group_of(&waiter.group),
        ]
    });
    let holder_columns = ["HOLDER", "PERMITS", "SLOT", "TOKEN", "AGE", "LEFT", "GROUP"];
    let waiter_columns =
        ["WAITER", "PERMITS", "PLACE", "PRIORITY", "WAITED", "LIMIT", "WHY", "GROUP"];
    let unused_columns = usize::from(groups.is_empty());
    format!(
        "{}: {}\n{}{}{}",
        shown(name),
        summary(status),
        group_section(groups),
        section(
            &holder_columns[..holder_columns.len() - unused_columns],
            holders.collect(),
            status.holders
        ),
        section(
            &waiter_columns[..waiter_columns.len() - unused_columns],
            waiters.collect(),
            status.waiters.unwrap_or(0)
        ),
    )
}

/// What holds a waiter up, and where if that is at another of its names.
fn hindrance(name: &BStr, waiter: &Waiter) -> String {
    let reason = or_dash(serde_json::json!(waiter.reason).as_str());
    match waiter.blocked_by.as_ref().filter(|other| *other != name) {
        Some(other) => format!("{reason} at {}", shown(other)),
        None => reason,
    }
}

pub fn group(name: &BStr, id: &[u8], group: &GroupStatus) -> String {
    let section = group_section(&[(id.into(), group.clone())]);
    format!("{}: {}\n{section}", shown(name), summary(&group.status))
}

fn group_section(groups: &[(BString, GroupStatus)]) -> String {
    let rows = groups.iter().map(|(id, group)| {
        let paused = (!group.paused.is_zero())
            .then(|| format!(" (paused for {})", rounded_up(group.paused)));
        [
            shown(id) + &paused.unwrap_or_default(),
            or_dash(group.limit),
            group.used.to_string(),
            or_dash(group.waiters),
        ]
    });
    section(&["GROUP", "LIMIT", "USED", "WAITERS"], rows.collect(), groups.len() as u64)
}

pub fn top(Overview { queues, missing }: &Overview) -> String {
    let rows = queues.iter().map(|(node, queue)| {
        [
            shown(&queue.name),
            queue.waiters.to_string(),
            rounded(queue.waited),
            queue.used.to_string(),
            or_dash(queue.limit),
            harmless(node),
            or_dash(queue.held.map(rounded)),
        ]
    });
    let mut text =
        table(&["NAME", "WAITERS", "LONGEST WAIT", "USED", "LIMIT", "NODE", "OLDEST LEASE"], rows);
    for (node, error) in missing {
        text += &(harmless(&format!("{node} is left out: {error}")) + "\n");
    }
    text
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
    table(&["NAME", "LIMIT", "USED", "HOLDERS", "WAITERS"], rows)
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
    if status.reserved > 0 {
        parts.push(format!("{} set aside", status.reserved));
    }
    if !status.paused.is_zero() {
        parts.push(format!("paused for {}", rounded_up(status.paused)));
    }
    if !status.grace.is_zero() {
        parts.push(grace_period(status.grace, status.grace_reason.as_deref()));
    }
    parts.join(", ")
}

fn section<const N: usize>(columns: &[&str], rows: Vec<[String; N]>, total: u64) -> String {
    match (rows.len(), total.saturating_sub(rows.len() as u64)) {
        (0, _) => String::new(),
        (_, 0) => format!("\n{}", table(columns, rows)),
        (_, more) => format!("\n{}and {more} more (see --count)\n", table(columns, rows)),
    }
}

/// Cells beyond the last column are left out.
pub fn table<const N: usize>(
    columns: &[&str],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut writer = TabWriter::new(Vec::new());
    let lines = rows.into_iter().map(|row| row[..columns.len()].join("\t"));
    for line in [columns.join("\t")].into_iter().chain(lines) {
        writeln!(writer, "{line}").expect("it writes to memory");
    }
    String::from_utf8_lossy(&writer.into_inner().expect("it writes to memory")).into_owned()
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
