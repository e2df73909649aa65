//! `INFO semaphore`.

use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;

use redis_semaphore_core::Reason;

use super::ABANDONED;
use super::state::Engine;
use crate::server::InfoSection;
use crate::{clock, settings};

pub fn report(engine: &mut Engine, section: &InfoSection) {
    engine.follow_resetstat();
    let pause = engine.authority.longest_pause(clock::now());
    let (gauges, counters) = (engine.scheduler.gauges(), engine.scheduler.counters());
    let waits_ms = counters.recent_waits_ms();
    for (field, value) in [
        (c"waiters", gauges.waits as i64),
        (c"bound_leases", gauges.bound_leases as i64),
        (c"grace_ms", pause.map_or(0, |pause| pause.left_ms)),
        (c"failover_grace_ms", settings::grace_ms()),
        (c"crash_detection", engine.journal.failure().is_none().into()),
        (c"evicted_keys", engine.evictions),
        (c"granted", counters.granted),
        (c"handed_off", counters.handed_off),
        (c"refused", counters.refused),
        (c"timed_out", counters.timed_out),
        (c"released", counters.released),
        (c"expired", counters.expired + ABANDONED.load(Relaxed)),
        (c"refresh_lost", counters.refresh_lost),
        (c"wait_p50_ms", waits_ms.value_at_quantile(0.5) as i64),
        (c"wait_p90_ms", waits_ms.value_at_quantile(0.9) as i64),
        (c"wait_p99_ms", waits_ms.value_at_quantile(0.99) as i64),
        (c"wait_max_ms", waits_ms.max() as i64),
        (c"long_leases", gauges.long_leases as i64),
        (c"inboxes", gauges.inboxes as i64),
        (c"inbox_events", gauges.events as i64),
    ] {
        section.add(field, value);
    }
    section.add_text(c"grace_reason", pause.map_or(c"none", |pause| word_for(pause.reason)));
}

fn word_for(reason: Reason) -> &'static CStr {
    match reason {
        Reason::Promotion => c"promotion",
        Reason::Handover => c"planned_switch",
        Reason::Restart => c"restart",
        Reason::UnknownStart => c"unknown_start",
        Reason::DataNotLoaded => c"data_not_loaded",
        Reason::Eviction => c"eviction",
        Reason::SlotMove => c"slot_move",
        Reason::ClockStep => c"clock_step",
        Reason::Doubt => c"role_in_doubt",
    }
}
