use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take before the test fails. Generous, since it never measures speed.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < TIMEOUT, "gave up waiting: {what}");
        thread::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(50)),
        );
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}
