//! Notices `CONFIG RESETSTAT`, for which the server has no event, by the fall in its own counts.
//!
//! Reading those costs as much as several commands, so it is done only at each tick and for `INFO`. The
//! server's count of our commands then tells how many came after the reset, and must still be counted.

use std::ffi::CStr;

use redis_semaphore_core::Totals;

use crate::server;

/// A reset that more of our commands precede within its tick takes effect at the end of that tick.
const MOST_NOTED: usize = 64;

pub struct ResetWatch {
    commands: Vec<&'static CStr>,
    /// From Redis 7.2 on, the server counts a command that blocks only when it ends.
    counts_blocked_late: bool,
    /// What the server's counts of commands and of bytes are at least, unless they were reset.
    least_commands: i64,
    least_bytes: i64,
    begun: i64,
    /// Before each command since the last look: how many the server had counted, and our totals.
    noted: Vec<(i64, Totals)>,
}

impl ResetWatch {
    pub fn new(commands: Vec<&'static CStr>) -> Self {
        Self {
            commands,
            counts_blocked_late: server::version_number() >= 0x07_02_00,
            least_commands: 0,
            least_bytes: 0,
            begun: 0,
            noted: Vec::with_capacity(MOST_NOTED),
        }
    }

    pub fn before_command(&mut self, totals: &Totals, blocked: usize) {
        if self.noted.len() < MOST_NOTED {
            self.noted.push((self.counted(blocked), *totals));
        }
        self.begun += 1;
        self.least_commands += 1;
    }

    /// The server may never count this command.
    pub fn on_block(&mut self) {
        self.least_commands -= 1;
    }

    /// A server that counts late never counts a command whose client has left.
    pub fn on_blocked_client_left(&mut self) {
        self.begun -= i64::from(self.counts_blocked_late);
    }

    /// If there was a reset since the last look, gives what the totals were at that moment.
    pub fn look(&mut self, totals: &Totals, blocked: usize) -> Option<Totals> {
        let [commands, bytes] =
            server::statistics(["total_commands_processed", "total_net_input_bytes"]);
        let was_reset = commands < self.least_commands || bytes < self.least_bytes;
        (self.least_commands, self.least_bytes) = (commands, bytes);
        let at_reset = was_reset.then(|| {
            let counted_then = self.counted(blocked) - server::calls_of(&self.commands);
            let next_command = self.noted.iter().find(|&&(counted, _)| counted >= counted_then);
            next_command.map_or(*totals, |&(_, totals)| totals)
        });
        self.noted.clear();
        at_reset
    }

    fn counted(&self, blocked: usize) -> i64 {
        self.begun - if self.counts_blocked_late { blocked as i64 } else { 0 }
    }
}
