//! Load, unload, and the routing of the server's events.

use crate::server::{
    self, BlockedClient, Context, Event, InfoSection, REPLICATED_COMMANDS, Str, Topic,
};
use crate::state::{self, State};
use crate::{clock, commands, settings};

pub fn load(context: &Context, args: &[Str]) -> Result<(), String> {
    let mut needed = REPLICATED_COMMANDS.into_iter().chain(Context::CALLED_COMMANDS);
    if let Some(command) = needed.find(|command| !context.has_command(command)) {
        return Err(format!(
            "it needs the command {command:?}, which rename-command has taken away"
        ));
    }
    commands::register(context)?;
    settings::register(context, args)?;
    state::replace(Some(State::new(context)));

    // Last, because Redis 7.0 keeps the subscriptions of a module that fails to load.
    context.register_info();
    context.subscribe_to_evictions();
    for topic in [
        Topic::Role,
        Topic::Replicas,
        Topic::Persistence,
        Topic::Shutdown,
        Topic::Cron,
        Topic::Config,
    ] {
        context.subscribe(topic);
    }
    Ok(())
}

/// The server itself refuses to unload while a client waits or a timer runs.
pub fn unload(context: &Context) -> Result<(), &'static str> {
    const BUSY: &str = "it is still at work; try again";
    if server::wake_is_pending() {
        return Err(BUSY);
    }
    // Redis 7.2 and 8 would abort on the rule afterwards.
    if context.acl_names_command(b"sem.") {
        return Err("an ACL rule names one of its commands; remove the rule first");
    }
    state::with(|state| state.failover.before_unload(context)).ok_or(BUSY)??;
    state::replace(None);
    Ok(())
}

pub fn report(section: &InfoSection) {
    state::with(|state| {
        section.add(c"waiters", state.waiters.count() as i64);
        section.add(c"bound_leases", state.bindings.count() as i64);
        state.failover.report(section);
        state.metrics.report(section);
    });
}

/// Gives `None` if the state was in use.
pub fn handle(context: &Context, event: Event) -> Option<()> {
    match event {
        Event::BeforeSleep => {
            // Unblocking may call straight back into the module, so the state must be free by then.
            let due = state::with(|state| state.waiters.take_due())?;
            due.iter().for_each(BlockedClient::unblock);
            Some(())
        }
        _ => state::with(|state| route(state, context, event)),
    }
}

fn route(state: &mut State, context: &Context, event: Event) {
    match event {
        Event::Timer(tag) => state.on_timer(context, tag),
        Event::ReplyDue(ticket) => state.reply_to_waiter(context, ticket),
        Event::WaiterGone(ticket) => state.waiters.abandon(context, ticket),
        Event::WaitOver { ticket, client_left } => {
            state.waiters.forget(context, ticket, client_left)
        }
        Event::AfterSleep => state.waiters.begin_turn(),
        Event::Disconnected { client_id } => {
            if state.bindings.connection_closed(client_id) {
                reclaim_orphans(state, context);
                // Redis 7.0 has already settled how long to sleep.
                server::wake_event_loop();
            }
        }
        Event::Cron { hz } => {
            let now = clock::now();
            state.bindings.forget_lapsed(now);
            reclaim_orphans(state, context);
            state.waiters.tick(context, now);
            if state.failover.tick(context, hz, now) {
                state.waiters.wake_all(context);
            }
        }
        Event::ConfigChanged => {
            if state.failover.follow_config(context) {
                state.waiters.wake_all(context);
            }
        }
        Event::Promoted => state.failover.promoted(context),
        Event::Demoted => {
            state.failover.demoted(context);
            state.waiters.stand_down(context);
            state.bindings = Default::default();
        }
        Event::ReplicaJoined => state.failover.replicas_changed(1),
        Event::ReplicaLeft => state.failover.replicas_changed(-1),
        Event::BlockingSaveStarted => state.failover.save_started(),
        Event::SaveEnded { succeeded } => state.failover.save_ended(succeeded),
        Event::ShuttingDown => state.failover.before_shutdown(context),
        Event::Evicted(key) => state.failover.key_evicted(context, key.bytes(), state.is_cluster),
        Event::BeforeSleep => {}
    }
}

fn reclaim_orphans(state: &mut State, context: &Context) {
    for (name, owner, token) in state.bindings.take_orphans() {
        state.waiters.reclaim(context, &name, owner, token);
    }
}
