//! The module's settings.

use redis_semaphore_core::protocol::integer;
use redis_semaphore_core::{MAX_DURATION_MS, Settings, Shown, Ttl};

use crate::server::{Context, Setting, Str, Takes};

const FOLLOWS_DEFAULT_TTL: i64 = -1;

static DEFAULT_TTL: Setting =
    Setting::new(c"default-ttl", 30_000, Takes::Milliseconds(1..=MAX_DURATION_MS));
static FAILOVER_GRACE: Setting = Setting::new(
    c"failover-grace",
    FOLLOWS_DEFAULT_TTL,
    Takes::Milliseconds(FOLLOWS_DEFAULT_TTL..=MAX_DURATION_MS),
);
static CONFIRM: Setting = Setting::new(c"confirm", 0, Takes::OneOf(&[c"long", c"all"]));

pub fn default_ttl() -> Ttl {
    Ttl::Millis(DEFAULT_TTL.get())
}

/// The module's settings, and those of the server's that the node follows.
pub fn read(context: &Context) -> Settings {
    Settings {
        default_ttl_ms: DEFAULT_TTL.get(),
        failover_grace_ms: Some(FAILOVER_GRACE.get()).filter(|&ms| ms != FOLLOWS_DEFAULT_TTL),
        confirms_all: CONFIRM.get() == 1,
        aof_is_on: context.server_info(c"persistence").number("aof_enabled") == Some(1),
        // The server makes `dir` its working directory.
        folder: std::env::current_dir().unwrap_or_else(|_| ".".into()),
    }
}

/// Registers the settings, with the load arguments as their defaults.
pub fn register(context: &Context, args: &[Str]) -> Result<(), String> {
    let mut settings =
        [&DEFAULT_TTL, &FAILOVER_GRACE, &CONFIRM].map(|setting| (setting, setting.default));
    for pair in args.chunks(2) {
        let name = pair[0].bytes().to_ascii_lowercase();
        let name = name.strip_prefix(b"semaphore.").unwrap_or(&name);
        let Some((setting, value)) =
            settings.iter_mut().find(|(setting, _)| setting.name.to_bytes() == name)
        else {
            return Err(format!(
                "unknown argument '{}': there are default-ttl, failover-grace and confirm",
                Shown::new(name)
            ));
        };
        let given = pair.get(1).map_or(&[][..], Str::bytes);
        *value = parse(&setting.takes, given)
            .map_err(|wanted| format!("{} takes {wanted}", Shown::new(name)))?;
    }
    context.register_settings(&settings)
}

/// Fails with what the setting takes, in words.
fn parse(takes: &Takes, given: &[u8]) -> Result<i64, String> {
    match takes {
        Takes::Milliseconds(range) => {
            integer(given).filter(|ms| range.contains(ms)).ok_or_else(|| {
                format!("an integer of milliseconds from {} to {}", range.start(), range.end())
            })
        }
        Takes::OneOf(words) => {
            let index = words.iter().position(|word| word.to_bytes().eq_ignore_ascii_case(given));
            index.map(|index| index as i64).ok_or_else(|| {
                Vec::from_iter(words.iter().map(|word| word.to_string_lossy())).join(" or ")
            })
        }
    }
}
