//! Shows a view again every second.

use std::io::{self, IsTerminal};
use std::thread;
use std::time::Duration;

use redis_semaphore_client::Error;

use crate::failure::Failure;
use crate::streams::{print, say};

const PERIOD: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

/// It returns only with a failure.
pub fn watch(is_json: bool, look: impl Fn() -> Result<String, Error>) -> Result<String, Failure> {
    let (first, later) = match (is_json, io::stdout().is_terminal()) {
        (true, _) => ("", ""),
        (_, true) => (CLEAR_SCREEN, CLEAR_SCREEN),
        _ => ("", "\n"),
    };
    print(&format!("{first}{}", look()?))?;
    loop {
        thread::sleep(PERIOD);
        match look() {
            Ok(view) => print(&format!("{later}{view}"))?,
            // The watch goes on through an outage, since that is when it is needed most.
            Err(error) if error.is_transient() => say(error),
            Err(error) => return Err(error.into()),
        }
    }
}
