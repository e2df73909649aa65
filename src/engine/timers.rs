//! The work between commands: housekeeping, the alarm, and the end of a turn.

use redis_semaphore_core::scheduler::Obstacle;
use redis_semaphore_core::{Name, Now};

use super::state::Engine;
use super::{guards, neighbours};
use crate::clock;
use crate::server::{BlockedClient, Context, Timer, TimerTag, Topic};

/// The longest that each kind of work goes on before the server's clients get a turn.
const BATCH_US: i64 = 1_000;
const VISITS_PER_BATCH: usize = 256;
/// However high `hz` is.
const HOUSEKEEPING_EVERY_US: i64 = 50_000;
/// How old the cluster's layout may be: while somebody would notice, and otherwise.
const FRESH_LAYOUT_US: i64 = 190_000;
const LAYOUT_US: i64 = 990_000;
const JOURNAL_RETRY_US: i64 = 1_000_000;

pub fn on_cron(engine: &mut Engine, context: &Context, now: Now) {
    if now.steady_us - engine.pace.housekeeping_us < HOUSEKEEPING_EVERY_US
        && !engine.pace.housekeeping_is_due
    {
        return;
    }
    engine.pace.housekeeping_us = now.steady_us;
    keep_house(engine, context, now);
    if context.writes_are_paused() {
        engine.scheduler.excuse_listeners(now);
    }
    engine.scheduler.tick(now);
    work(engine, context, now);
    engine.alarm.stop_if_overdue(context, now.steady_us);
    // Only a timer can end the subscription.
    engine.pace.housekeeping_is_due |=
        context.is_subscribed(Topic::EventLoop) && !engine.follows_turns();
}

/// Lets the authority see, decide and speak, and keeps the journal.
fn keep_house(engine: &mut Engine, context: &Context, now: Now) {
    engine.pace.housekeeping_is_due = false;
    if context.is_cluster() {
        let is_watched = engine.scheduler.gauges().waits > 0
            || engine.authority.awaits_slots()
            || engine.authority.longest_grace(now).is_some();
        refresh_layout(engine, context, if is_watched { FRESH_LAYOUT_US } else { LAYOUT_US }, now);
    }
    if engine.authority.has_replicas() {
        neighbours::look_at_replicas(context, &mut engine.authority, now);
    }
    engine.authority.tick(now);
    neighbours::carry_out_actions(context, &mut engine.authority);
    engine.follow_pause(context, now);

    engine.journal.note_watchers(engine.authority.watchers());
    engine.log.follow_disk(context, engine.journal.failure());
    if engine.journal.failure().is_some() && now.steady_us >= engine.pace.journal_retry_us {
        engine.pace.journal_retry_us = now.steady_us + JOURNAL_RETRY_US;
        engine.begin_copy();
    }
    confirm(engine, now);
    if engine.journal.failure().is_none() {
        engine.copy_if_due();
    }
    engine.remove_served_files(now);
}

pub fn refresh_layout(engine: &mut Engine, context: &Context, oldest_us: i64, now: Now) {
    if engine.pace.layout_us.is_none_or(|read_at_us| now.steady_us - read_at_us >= oldest_us) {
        engine.pace.layout_us = Some(now.steady_us);
        engine.cluster_is_down = context.cluster_is_down();
        if engine.authority.see_layout(neighbours::read_layout(context)) {
            engine.adoption.request();
        }
    }
}

/// Lets the answers go whose writes are on the disk and on the replicas.
fn confirm(engine: &mut Engine, now: Now) {
    engine.write_notes();
    engine.journal.sync(now.steady_us);
    let replicated_us =
        if guards::is_on("confirmation") { engine.authority.confirmed_us(now) } else { i64::MAX };
    engine.scheduler.confirm(replicated_us.min(engine.journal.confirmed_us()), now);
}

/// A batch of the work that writes no key.
fn work(engine: &mut Engine, context: &Context, now: Now) {
    let (mut keyspace, scheduler, adoption) = engine.keyspace(context, now);
    let ends_at_us = clock::steady_us() + BATCH_US;
    while (scheduler.step(&mut keyspace, now) || adoption.step(&mut keyspace, scheduler))
        && clock::steady_us() < ends_at_us
    {}
}

/// Each semaphore gets a callback of its own, so that its writes are one transaction in one cluster
/// slot. The alarm takes the first, and starts a timer for each of the others.
pub fn on_timer(engine: &mut Engine, context: &Context, tag: TimerTag, now: Now) {
    if engine.alarm.take(tag) {
        engine.pace.batch_us = None;
        if engine.pace.housekeeping_is_due {
            return keep_house(engine, context, now);
        }
        work(engine, context, now);
        visit_next(engine, context, now);
        for _ in engine.scheduler.due_visits(now).take(VISITS_PER_BATCH) {
            Timer::start(context, 0);
        }
    } else if now.steady_us - *engine.pace.batch_us.get_or_insert(now.steady_us) < BATCH_US {
        visit_next(engine, context, now);
    }
}

fn visit_next(engine: &mut Engine, context: &Context, now: Now) {
    let Some(name) = engine.scheduler.due_visits(now).next().cloned() else { return };
    if let Some(obstacle) = visit(engine, context, &name, now) {
        engine.scheduler.obstructed(&name, obstacle, now);
    }
}

fn visit(engine: &mut Engine, context: &Context, name: &Name, now: Now) -> Option<Obstacle> {
    let names = engine.namer.of(name);
    // A restarted server refuses clients' writes for a while, and may lose its role or slot meanwhile.
    if engine.scheduler.must_restore(name) && engine.keyspace(context, now).0.may_restore(name) {
        let outcome = engine.write(context, &names, None, now, |scheduler, site| {
            scheduler.operate(site, |_| Ok(()))
        });
        return outcome.err().map(Obstacle::Final);
    }
    let obstacle = engine.keyspace(context, now).0.obstacle(&names);
    obstacle.or_else(|| {
        let outcome =
            engine.write(context, &names, None, now, |scheduler, site| scheduler.visit(site));
        outcome.err().map(Obstacle::Final)
    })
}

/// Gives the clients to unblock.
pub fn end_turn(engine: &mut Engine, context: &Context, now: Now) -> Vec<BlockedClient> {
    engine.parked.check_held_replies(context, None, &mut engine.scheduler, now);
    if let Some(held_us) = engine.scheduler.latest_held_us() {
        let is_new = held_us >= engine.pace.confirmation_us;
        engine.pace.confirmation_us = now.steady_us;
        if engine.authority.has_replicas() {
            let own_offset = neighbours::look_at_replicas(context, &mut engine.authority, now);
            if is_new {
                engine.authority.must_confirm(own_offset, now);
                neighbours::carry_out_actions(context, &mut engine.authority);
            }
        }
        confirm(engine, now);
    }
    engine.parked.mark_unblocked(engine.scheduler.end_turn())
}
