//! `INFO semaphore`.

use std::ffi::CStr;

use redis_semaphore_core::leadership::Awaited;
use redis_semaphore_core::{Info, Reason};

use crate::server::InfoSection;

/// `abandoned` counts the sets of owners that have expired under their holders.
pub fn report(info: &Info, abandoned: i64, section: &InfoSection) {
    let (counters, waits_ms) = (info.counters.totals, info.counters.recent_waits_ms());
    for (field, value) in [
        (c"waiters", info.waiters as i64),
        (c"bound_leases", info.bound_leases as i64),
        (c"grace_ms", info.pause.map_or(0, |pause| pause.left_ms)),
        (c"failover_grace_ms", info.grace_ms),
        (c"crash_detection", info.journal_works.into()),
        (c"evicted_keys", counters.evicted_keys),
        (c"granted", counters.granted),
        (c"handed_off", counters.handed_off),
        (c"refused", counters.refused),
        (c"timed_out", counters.timed_out),
        (c"released", counters.released),
        (c"expired", counters.expired + abandoned),
        (c"refresh_lost", counters.refresh_lost),
        (c"wait_p50_ms", waits_ms.value_at_quantile(0.5) as i64),
        (c"wait_p90_ms", waits_ms.value_at_quantile(0.9) as i64),
        (c"wait_p99_ms", waits_ms.value_at_quantile(0.99) as i64),
        (c"wait_max_ms", waits_ms.max() as i64),
        (c"long_leases", info.long_leases as i64),
        (c"inboxes", info.inboxes as i64),
        (c"inbox_events", info.inbox_events as i64),
    ] {
        section.add(field, value);
    }
    section.add_text(c"grace_reason", info.pause.map_or(c"none", |pause| word_for(pause.reason)));
    section.add(c"indexed_leases", info.indexed_leases as i64);
    section.add(c"damaged_journals", info.damaged_journals as i64);
    let lease = info.primary_lease;
    section.add(c"voters", lease.voters as i64);
    section.add(c"voters_backing", lease.voters_backing as i64);
    section.add(c"replicas_in_sync", lease.replicas_in_sync as i64);
    section.add(c"replicas_out_of_sync", lease.replicas_out_of_sync as i64);
    section.add(c"proof_age_ms", lease.proof_age_ms.unwrap_or(-1));
    let awaited = match info.awaited {
        None => c"none",
        Some(Awaited::Voters) => c"voters",
        Some(Awaited::Demotion) => c"demotion",
        Some(Awaited::ReplicasAfterStop) => c"replicas_after_stop",
        Some(Awaited::ReplicasAfterStall) => c"replicas_after_stall",
    };
    section.add_text(c"waiting_for", awaited);
    section.add(c"confirms_all", info.confirms_all.into());
    section.add(c"has_every_lease", info.has_every_lease.into());
    section.add(c"default_ttl_ms", info.default_ttl_ms);
}

fn word_for(reason: Reason) -> &'static CStr {
    match reason {
        Reason::Promotion => c"promotion",
        Reason::PlannedSwitch => c"planned_switch",
        Reason::Restart => c"restart",
        Reason::UnknownStart => c"unknown_start",
        Reason::DataNotLoaded => c"data_not_loaded",
        Reason::Eviction => c"eviction",
        Reason::SlotMove => c"slot_move",
        Reason::ClockStep => c"clock_step",
        Reason::RoleInDoubt => c"role_in_doubt",
    }
}
