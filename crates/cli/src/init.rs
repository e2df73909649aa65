//! Being a container's first process.

use std::{io, process, thread};

use nix::sys::signal::{SigSet, Signal};

/// The kernel spares process 1 the signals that it has no handler for, so `docker stop` would have to wait
/// and kill. This must run before any thread starts, because threads inherit the mask.
pub fn end_at_signals() -> io::Result<()> {
    if process::id() == 1 {
        let ending = SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]);
        ending.thread_block()?;
        let wait = move || ending.wait().map(|signal| process::exit(128 + signal as i32));
        thread::Builder::new().spawn(wait)?;
    }
    Ok(())
}
