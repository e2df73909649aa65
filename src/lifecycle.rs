//! Load and unload.

use crate::driver::{self, Driver};
use crate::server::{self, Context, REPLICATED_COMMANDS, Str, Topic};
use crate::{commands, settings};

pub fn load(context: &Context, args: &[Str]) -> Result<(), String> {
    let mut needed = (REPLICATED_COMMANDS.into_iter().chain(Context::CALLED_COMMANDS))
        .chain(context.is_cluster().then_some(c"CLUSTER"));
    if let Some(command) = needed.find(|command| !context.has_command(command)) {
        return Err(format!(
            "it needs the command {command:?}, which rename-command has taken away"
        ));
    }
    if context.is_cluster()
        && context.server_info(c"server").text("valkey_version") == Some("8.0.0")
    {
        return Err(
            "in a cluster it needs Valkey 8.0.1: 8.0.0 crashes when a module asks for the nodes"
                .into(),
        );
    }
    let commands = commands::register(context)?;
    settings::register(context, args)?;
    driver::replace(Some(Driver::new(context, commands)));

    // Last, because Redis 7.0 keeps the subscriptions of a module that fails to load.
    context.register_info();
    context.subscribe_to_key_losses();
    for topic in [
        Topic::Role,
        Topic::Replicas,
        Topic::Persistence,
        Topic::Shutdown,
        Topic::Cron,
        Topic::Config,
        Topic::Flushes,
        Topic::Swaps,
    ] {
        context.subscribe(topic);
    }
    if context.is_cluster() {
        context.subscribe_to_messages();
    }
    // A replica reads its primary's last notice as their connection ends.
    if context.is_replica() {
        context.subscribe(Topic::Clients);
    }
    Ok(())
}

/// The server itself refuses to unload while a client waits or a timer runs.
pub fn unload(context: &Context) -> Result<(), &'static str> {
    const BUSY: &str = "it is still at work; try again";
    if context.is_cluster() {
        return Err(
            "a cluster node would go on calling it for other nodes' messages; restart instead",
        );
    }
    // Redis 7.2 and 8 would abort on the rule afterwards.
    if context.acl_names_command(b"sem.") {
        return Err("an ACL rule names one of its commands; remove the rule first");
    }
    driver::with(|driver| driver.prepare_unload(context)).ok_or(BUSY)??;
    if server::wake_is_pending() {
        return Err(BUSY);
    }
    driver::with(|driver| driver.unload(context));
    driver::replace(None);
    Ok(())
}
