//! For the subcommands that wait for several things at once.

use std::io;

use tokio::runtime::{Builder, Runtime};

/// It only keeps time: the client has a thread of its own for I/O.
pub fn new() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_time().build()
}
