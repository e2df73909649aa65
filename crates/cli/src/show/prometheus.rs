//! The Prometheus text format.

use redis_semaphore_client::{BString, Status};

use super::text::shown;

type Reading = fn(&Status) -> Option<f64>;

/// Counts stay below 2^53, so a float holds them exactly.
const GAUGES: [(&str, &str, Reading); 6] = [
    ("limit", "The limit in force.", |status| Some(status.limit? as f64)),
    ("used", "Permits in use.", |status| Some(status.used as f64)),
    ("available", "Permits free.", |status| Some(status.available? as f64)),
    ("holders", "Live leases.", |status| Some(status.holders as f64)),
    ("waiters", "Callers in the queue.", |status| Some(status.waiters? as f64)),
    ("grace_seconds", "Time left of a grace period.", |status| Some(status.grace.as_secs_f64())),
];

pub fn list(semaphores: &[(BString, Status)]) -> String {
    let mut text = String::new();
    for (gauge, help, read) in GAUGES {
        let metric = format!("redis_semaphore_{gauge}");
        text += &format!("# HELP {metric} {help}\n# TYPE {metric} gauge\n");
        for (name, status) in semaphores {
            if let Some(value) = read(status) {
                let label = shown(name).replace('\\', "\\\\").replace('"', "\\\"");
                text += &format!("{metric}{{name=\"{label}\"}} {value}\n");
            }
        }
    }
    text
}
