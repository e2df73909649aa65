//! Routes the server's events to the machines.

use redis_semaphore_core::Now;
use redis_semaphore_core::authority::Message;

use super::state::Engine;
use super::{neighbours, timers};
use crate::server::{BlockedClient, Context, Event};
use crate::settings;

/// How old the cluster's layout may be when another node's message is judged by it.
const MESSAGE_LAYOUT_US: i64 = 90_000;

/// Gives the clients to unblock.
pub fn route(engine: &mut Engine, context: &Context, event: Event) -> Vec<BlockedClient> {
    if let Event::AfterSleep = event {
        engine.pace.turn_is_open = true;
        engine.scheduler.begin_turn();
        return Vec::new();
    }
    let is_serving = matches!(event, Event::Cron { .. } | Event::Promoted);
    let now = if is_serving { engine.now_serving(context) } else { engine.now() };
    let mut due = Vec::new();
    match event {
        Event::Cron { hz } => {
            engine.authority.set_tick_us(1_000_000 / hz.max(1));
            timers::on_cron(engine, context, now);
        }
        Event::Timer(tag) => timers::on_timer(engine, context, tag, now),
        Event::BeforeSleep => {
            engine.pace.turn_is_open = false;
            due = timers::end_turn(engine, context, now);
        }
        Event::ReplyDue(ticket) => {
            engine.parked.send_reply(
                context,
                ticket,
                &mut engine.scheduler,
                &mut engine.namer,
                now,
            );
        }
        Event::WaiterGone(ticket) => engine.scheduler.call_ended(ticket, true, now),
        Event::WaitOver { ticket, client_left } => {
            engine.scheduler.call_ended(ticket, client_left, now);
            engine.parked.forget(ticket);
        }
        Event::Disconnected { client_id } => {
            engine.parked.check_held_replies(context, Some(client_id), &mut engine.scheduler, now);
            engine.scheduler.connection_closed(client_id);
        }
        Event::Flushed => engine.scheduler.audit_all(),
        Event::DatabasesSwapped => {
            engine.scheduler.audit_all();
            engine.adoption.request();
        }
        Event::BlockingSaveStarted => engine.run.save_started(),
        Event::SaveEnded { succeeded } => engine.run.save_ended(succeeded),
        Event::ShuttingDown => stop(engine, context, now),
        _ => route_to_authority(engine, context, event, now),
    }
    if matches!(event, Event::WaitOver { .. } | Event::Timer(_)) && !engine.follows_turns() {
        context.unsubscribe_from_event_loop();
        engine.pace.turn_is_open = false;
    }
    if engine.run.has_begun {
        engine.settle(context, now);
    }
    due
}

/// The events that may start or end a pause.
fn route_to_authority(engine: &mut Engine, context: &Context, event: Event, now: Now) {
    match event {
        Event::Promoted => {
            engine.authority.promoted(neighbours::inherited_position(context), now);
            engine.adoption.request();
            engine.note_write(context);
            // The node takes over its slots only after this event.
            engine.pace.layout_us = None;
        }
        Event::Demoted => {
            engine.authority.demoted(neighbours::own_position(context), now);
            neighbours::carry_out_actions(context, &mut engine.authority);
            engine.scheduler.demoted(now);
            engine.note_write(context);
        }
        Event::ReplicaJoined | Event::ReplicaLeft => {
            neighbours::look_at_replicas(context, &mut engine.authority, now);
            if let Event::ReplicaJoined = event {
                engine.authority.must_tell_replicas();
            }
        }
        Event::ConfigChanged => follow_config(engine, context),
        Event::Evicted(key) => {
            let Some(name) = engine.keyspace(context, now).0.semaphore_hit_by_eviction(key.bytes())
            else {
                return;
            };
            engine.authority.key_evicted(&name, now);
            engine.scheduler.key_evicted(&name, now);
            engine.log.eviction(context, &name, now.steady_us);
            engine.evictions += 1;
            engine.note_write(context);
        }
        Event::Message { sender, payload } => {
            return receive(engine, context, sender, payload, now);
        }
        _ => return,
    }
    engine.follow_pause(context, now);
    engine.pace.housekeeping_is_due = true;
}

fn follow_config(engine: &mut Engine, context: &Context) {
    let ordinary_ms = engine.authority.ordinary_ms();
    engine.authority.set_grace_ms(settings::grace_ms());
    if engine.authority.ordinary_ms() < ordinary_ms {
        engine.adoption.request();
    }
    engine.journal.note_grace(settings::grace_ms());
    engine.scheduler.review_all();
    engine.run.follow_config(context);
    engine.parked.follow_config(context);
    if engine.journal.is_in_another_folder() || engine.journal.failure().is_some() {
        engine.begin_copy();
    }
}

fn receive(engine: &mut Engine, context: &Context, sender: &[u8], payload: &[u8], now: Now) {
    let (Ok(sender), Some(message)) = (str::from_utf8(sender), neighbours::decode(payload)) else {
        return;
    };
    if matches!(message, Message::Question { .. } | Message::Grace { .. }) {
        let is_known = engine.authority.layout().owner(sender).is_some();
        timers::refresh_layout(engine, context, if is_known { MESSAGE_LAYOUT_US } else { 0 }, now);
    }
    engine.pace.housekeeping_is_due |= matches!(message, Message::StoodDown { .. });
    engine.authority.receive(sender, message, now);
    neighbours::carry_out_actions(context, &mut engine.authority);
}

fn stop(engine: &mut Engine, context: &Context, now: Now) {
    // A stop during loading leaves things as the last run left them.
    if engine.run.has_begun {
        engine.write_notes();
        let stop = engine
            .run
            .stop(context, &engine.authority, now)
            .filter(|_| !engine.scheduler.awaits_restore());
        if stop.is_some() || engine.journal.is_placed() {
            engine.journal.close(stop);
        }
        engine.remove_served_files(now);
    }
}
