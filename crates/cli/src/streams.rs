//! Writes to stdout and stderr.

use std::fmt::Display;
use std::io::{self, Write};

use crate::show::text::harmless;

/// Unlike `print!`, it doesn't panic at a closed pipe.
pub fn print(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes())?;
    out.flush()
}

/// One line on stderr. A stderr that is gone is no reason to fail.
pub fn say(message: impl Display) {
    let line = format!("redis-sem: {}\n", harmless(&message.to_string()));
    drop(io::stderr().write_all(line.as_bytes()));
}
