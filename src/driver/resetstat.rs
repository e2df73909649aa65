//! Notices `CONFIG RESETSTAT`, for which the server has no event, by the fall in its own counts.

use crate::server;

/// Reading the counts costs more than one of our commands does. So only this many commands in a tick
/// look first, and none on a busy server, where a reset takes effect at the next tick.
const LOOKS_PER_TICK: u32 = 16;

#[derive(Default)]
pub struct ResetWatch {
    counts: [i64; 2],
    commands_since_tick: u32,
    is_busy: bool,
}

impl ResetWatch {
    /// Each of these says whether the statistics were reset since the last look.
    pub fn before_command(&mut self) -> bool {
        self.commands_since_tick = self.commands_since_tick.saturating_add(1);
        !self.is_busy && self.commands_since_tick <= LOOKS_PER_TICK && self.look()
    }

    pub fn on_tick(&mut self) -> bool {
        self.is_busy = std::mem::take(&mut self.commands_since_tick) > LOOKS_PER_TICK;
        self.look()
    }

    /// Somebody reads the counters, and may be about to reset them.
    pub fn on_info(&mut self) -> bool {
        self.commands_since_tick = 0;
        self.is_busy = false;
        self.look()
    }

    fn look(&mut self) -> bool {
        let counts = server::statistics(["total_commands_processed", "total_net_input_bytes"]);
        let before = std::mem::replace(&mut self.counts, counts);
        counts.iter().zip(before).any(|(&count, before)| count < before)
    }
}
