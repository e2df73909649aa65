//! The module's settings.

use redis_semaphore_core::{MAX_DURATION_MS, Settings, Shown, Ttl};

use crate::server::{Context, Setting, Str};
use crate::text::integer_in;

const FOLLOWS_DEFAULT_TTL: i64 = -1;

static DEFAULT_TTL: Setting = Setting::new(c"default-ttl", 30_000, 1..=MAX_DURATION_MS);
static FAILOVER_GRACE: Setting =
    Setting::new(c"failover-grace", FOLLOWS_DEFAULT_TTL, FOLLOWS_DEFAULT_TTL..=MAX_DURATION_MS);

pub fn default_ttl() -> Ttl {
    Ttl::Millis(DEFAULT_TTL.get())
}

/// The module's settings, and those of the server's that the node follows.
pub fn read(context: &Context) -> Settings {
    Settings {
        default_ttl_ms: DEFAULT_TTL.get(),
        failover_grace_ms: Some(FAILOVER_GRACE.get()).filter(|&ms| ms != FOLLOWS_DEFAULT_TTL),
        aof_is_on: context.server_info(c"persistence").number("aof_enabled") == Some(1),
        // The server makes `dir` its working directory.
        folder: std::env::current_dir().unwrap_or_else(|_| ".".into()),
    }
}

/// Registers the settings, with the load arguments as their defaults.
pub fn register(context: &Context, args: &[Str]) -> Result<(), String> {
    let mut settings = [&DEFAULT_TTL, &FAILOVER_GRACE].map(|setting| (setting, setting.default));
    for pair in args.chunks(2) {
        let name = pair[0].bytes().to_ascii_lowercase();
        let name = name.strip_prefix(b"semaphore.").unwrap_or(&name);
        let Some((setting, value)) =
            settings.iter_mut().find(|(setting, _)| setting.name.to_bytes() == name)
        else {
            return Err(format!(
                "unknown argument '{}': there are default-ttl and failover-grace",
                Shown::new(name)
            ));
        };
        let (min, max) = setting.range.clone().into_inner();
        *value = pair.get(1).and_then(|given| integer_in(given.bytes(), min..=max)).ok_or_else(
            || format!("{} takes an integer of milliseconds from {min} to {max}", Shown::new(name)),
        )?;
    }
    context.register_settings(&settings)
}
