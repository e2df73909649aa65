//! The Prometheus text format.

use redis_semaphore_client::{BString, GroupStatus, Status};

use super::text::shown;
use super::{FindingReading, NodeReading, Scrape, SemaphoreReading};

type Reading = fn(&Status) -> Option<f64>;

/// Counts stay below 2^53, so a float holds them exactly.
const GAUGES: [(&str, &str, Reading); 7] = [
    ("limit", "The limit in force.", |status| Some(status.limit? as f64)),
    ("used", "Permits in use.", |status| Some(status.used as f64)),
    ("available", "Permits free.", |status| Some(status.available? as f64)),
    ("holders", "Live leases.", |status| Some(status.holders as f64)),
    ("waiters", "Callers in the queue.", |status| Some(status.waiters? as f64)),
    ("grace_seconds", "Time left of a grace period.", |status| Some(status.grace.as_secs_f64())),
    ("paused_seconds", "Time left of a pause.", |status| Some(status.paused.as_secs_f64())),
];

/// Fields of `INFO semaphore`. One that ends in `_ms` is given in seconds.
const NODE_GAUGES: [(&str, &str); 22] = [
    ("waiters", "Waits on this node."),
    ("bound_leases", "Live leases that end with their connection."),
    ("long_leases", "Live leases that were confirmed, and are in the journal."),
    ("indexed_leases", "Leases that the module tracks in memory: long, bound or an inbox's."),
    ("inboxes", "Open inboxes."),
    ("inbox_events", "Events that inboxes have yet to deliver."),
    ("grace_ms", "Time left of the longest grace period."),
    ("failover_grace_ms", "The length of a whole grace period."),
    ("default_ttl_ms", "The length of a lease whose caller gives none."),
    ("crash_detection", "1 if the module can write to its folder."),
    ("damaged_journals", "Journals that the module could not read whole when it was loaded."),
    ("voters", "The Sentinels, or the primaries of a cluster of two shards or more."),
    ("voters_backing", "The voters that back this primary."),
    ("replicas_in_sync", "Replicas that long leases wait for."),
    ("replicas_out_of_sync", "Other replicas that could be promoted."),
    ("proof_age_ms", "The age of the proof that it is the primary, or below 0 if there is none."),
    ("confirms_all", "1 if it confirms every lease."),
    ("has_every_lease", "1 if a restart, or a replica's promotion, would need no grace period."),
    ("wait_p50_ms", "The median of recent waits that ended in a grant."),
    ("wait_p90_ms", "The 90th percentile of recent waits that ended in a grant."),
    ("wait_p99_ms", "The 99th percentile of recent waits that ended in a grant."),
    ("wait_max_ms", "The longest of recent waits that ended in a grant."),
];

const NODE_COUNTERS: [(&str, &str); 8] = [
    ("granted", "Grants."),
    ("handed_off", "Grants that went to a waiter."),
    ("refused", "Calls that were refused at once."),
    ("timed_out", "Waits that timed out."),
    ("released", "Leases that were released."),
    ("expired", "Leases that lapsed."),
    ("refresh_lost", "Refreshes that found their lease gone."),
    ("evicted_keys", "Keys evicted from semaphores that had holders."),
];

/// Labels as they stand between the braces, and a value.
type Sample = (String, f64);

pub fn list(semaphores: &[(BString, Status)]) -> String {
    statuses(&Vec::from_iter(semaphores.iter().map(|(name, status)| (name, status))))
}

pub fn scrape(Scrape { found_nodes, nodes, semaphores, findings, errors }: &Scrape) -> String {
    let alone = |value: f64| [(String::new(), value)];
    let waits =
        semaphores.iter().map(|one| (label("name", &one.name), one.oldest_wait.as_secs_f64()));
    let ages =
        semaphores.iter().map(|one| (label("name", &one.name), one.oldest_holder.as_secs_f64()));
    [
        family("discovery_up", "1 if the nodes could be listed.", alone(f64::from(*found_nodes))),
        family("scrape_errors", "What this scrape could not read.", alone(errors.len() as f64)),
        finding_families(findings),
        node_families(nodes),
        group_families(semaphores),
        statuses(&Vec::from_iter(semaphores.iter().map(|one| (&one.name, &one.status)))),
        family("oldest_wait_seconds", "How long the oldest waiter has waited.", waits),
        family("oldest_holder_seconds", "How long the oldest holder has held.", ages),
    ]
    .concat()
}

fn finding_families(findings: &[FindingReading]) -> String {
    let count = |severity: &str| {
        let alike = findings.iter().filter(|finding| finding.severity == severity);
        (label("severity", severity.as_bytes()), alike.count() as f64)
    };
    let each = findings.iter().map(|FindingReading { severity, nodes, problem }| {
        let labels = [("severity", *severity), ("node", nodes), ("problem", problem)];
        (labels.map(|(name, value)| label(name, value.as_bytes())).join(","), 1.0)
    });
    family("findings", "How many things are wrong.", ["broken", "unsafe", "warning"].map(count))
        + &family("finding", "1 for each thing that is wrong, in the words of doctor.", each)
}

fn group_families(semaphores: &[SemaphoreReading]) -> String {
    let each = |name: &str, help: &str, read: fn(&GroupStatus) -> Option<u64>| {
        let groups =
            semaphores.iter().flat_map(|one| one.groups.iter().map(|group| (&one.name, group)));
        let samples = groups.filter_map(|(name, (id, group))| {
            Some((format!("{},{}", label("name", name), label("group", id)), read(group)? as f64))
        });
        family(name, help, samples)
    };
    each("group_used", "Permits that a group uses.", |group| Some(group.used))
        + &each("group_limit", "A group's limit.", |group| group.limit)
        + &each("group_waiters", "A group's callers in the queue.", |group| group.waiters)
}

/// The calls that got an error, from the server before the module saw them or from the module.
fn failed_calls(node: &NodeReading, command: &str) -> Option<f64> {
    let stats = node.info.as_ref()?.get(&format!("cmdstat_sem.{command}"));
    let counts = stats
        .into_iter()
        .flat_map(|stats| stats.split(','))
        .filter_map(|count| count.split_once('='));
    let errors = counts.filter(|(name, _)| matches!(*name, "rejected_calls" | "failed_calls"));
    Some(errors.filter_map(|(_, count)| count.parse::<u64>().ok()).sum::<u64>() as f64)
}

fn statuses(semaphores: &[(&BString, &Status)]) -> String {
    let gauge = |(gauge, help, read): (_, _, Reading)| {
        let sample = |&(name, status): &(&BString, _)| Some((label("name", name), read(status)?));
        family(gauge, help, semaphores.iter().filter_map(sample))
    };
    GAUGES.map(gauge).concat()
}

fn node_families(nodes: &[NodeReading]) -> String {
    let place = |node: &NodeReading| label("node", node.address.as_bytes());
    let each = |name: &str, help: &str, read: &dyn Fn(&NodeReading) -> Option<f64>| {
        let samples = nodes.iter().filter_map(|node| Some((place(node), read(node)?)));
        family(&format!("node_{name}"), help, samples)
    };
    let number = |node: &NodeReading, field: &str| {
        node.field(&format!("semaphore_{field}"))?.parse::<f64>().ok()
    };
    let gauge = |(field, help): (&str, _)| match field.strip_suffix("_ms") {
        Some(stem) => {
            each(&format!("{stem}_seconds"), help, &|node| Some(number(node, field)? / 1e3))
        }
        None => each(field, help, &|node| number(node, field)),
    };
    let counter =
        |(field, help)| each(&format!("{field}_total"), help, &|node| number(node, field));
    let word = |field: &str, help: &str| {
        let samples = nodes.iter().filter_map(|node| {
            let word = node.field(&format!("semaphore_{field}")).filter(|&word| word != "none")?;
            Some((format!("{},{}", place(node), label("reason", word.as_bytes())), 1.0))
        });
        family(&format!("node_{field}"), help, samples)
    };
    [
        each("up", "1 if the node answered.", &|node| Some(node.info.is_some().into())),
        each("primary", "1 for a primary, 0 for a replica.", &|node| {
            Some((node.field("role")? == "master").into())
        }),
        each("module_loaded", "1 if the node has the module.", &|node| {
            Some(node.info.as_ref()?.contains_key("semaphore_waiters").into())
        }),
        word("grace_reason", "1 for what began the grace period under way."),
        word("waiting_for", "1 for what a primary that has stopped is waiting for."),
        each("acquire_errors_total", "Acquires that got an error.", &|node| {
            Some(failed_calls(node, "acquire")? + failed_calls(node, "macquire")?)
        }),
        each("refresh_errors_total", "Refreshes that got an error.", &|node| {
            failed_calls(node, "refresh")
        }),
        NODE_GAUGES.map(gauge).concat(),
        NODE_COUNTERS.map(counter).concat(),
    ]
    .concat()
}

fn family(name: &str, help: &str, samples: impl IntoIterator<Item = Sample>) -> String {
    let metric = format!("redis_semaphore_{name}");
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let mut text = format!("# HELP {metric} {help}\n# TYPE {metric} {kind}\n");
    for (labels, value) in samples {
        text += &match labels.is_empty() {
            true => format!("{metric} {value}\n"),
            false => format!("{metric}{{{labels}}} {value}\n"),
        };
    }
    text
}

fn label(name: &str, value: &[u8]) -> String {
    format!("{name}=\"{}\"", shown(value).replace('\\', "\\\\").replace('"', "\\\""))
}
