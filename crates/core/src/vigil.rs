//! A primary that was frozen may have been replaced meanwhile, and would serve the requests in its
//! buffers before it hears of that. So after a stall it doubts its role until every replica that it
//! had acknowledges something sent after the stall. A promoted replica never will.

use crate::{Now, Pause, Reason};

/// How late the server's housekeeping must be to count as a stall.
const STALL_MS: i64 = 500;
/// A failover that began during a stall may promote a replica this long after it.
const WATCHFUL_MS: i64 = 10_000;
/// Without proof the doubt lasts at least this long, time for Sentinel to demote the server.
const MIN_DOUBT_MS: i64 = 30_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Doubt {
    since_us: i64,
    replicas_needed: usize,
    /// The replication offset when the replicas were first asked.
    asked_at: Option<i64>,
}

#[derive(Debug, Default)]
pub struct Vigil {
    last_seen: Now,
    tick_ms: i64,
    replicas: usize,
    stalled_at_us: Option<i64>,
    doubt: Option<Doubt>,
}

impl Vigil {
    pub fn is_idle(&self) -> bool {
        self.doubt.is_none()
    }

    /// Call it before acting on a request. Either clock may show a stall: a paused virtual machine
    /// can stop the steady one.
    pub fn observe(&mut self, now: Now) {
        if self.replicas == 0 {
            return;
        }
        let gap_ms =
            now.ms_since(self.last_seen.steady_us).max(now.unix_ms() - self.last_seen.unix_ms());
        if gap_ms > self.tick_ms + STALL_MS {
            self.stalled_at_us = Some(now.steady_us);
            self.last_seen = now;
            self.begin_doubt(now);
        }
    }

    /// The server's housekeeping ran, and will again in `tick_ms`.
    pub fn tick(&mut self, now: Now, tick_ms: i64, grace_ms: i64) {
        self.observe(now);
        (self.last_seen, self.tick_ms) = (now, tick_ms);
        if self.pause(grace_ms, now).is_none() {
            self.doubt = None;
        }
    }

    pub fn set_replicas(&mut self, replicas: usize, now: Now) {
        self.observe(now);
        let is_watchful =
            self.stalled_at_us.is_some_and(|stalled_at| now.ms_since(stalled_at) < WATCHFUL_MS);
        if replicas < self.replicas && is_watchful {
            self.begin_doubt(now);
        }
        if self.replicas == 0 {
            self.last_seen = now;
        }
        self.replicas = replicas;
    }

    pub fn replicas(&self) -> usize {
        self.replicas
    }

    /// Weighs the replicas' acknowledged offsets. While the doubt lasts, the caller asks for new ones.
    /// Says whether this is the doubt's first hearing.
    pub fn hear(&mut self, own_offset: i64, acknowledged: &[i64]) -> bool {
        let Some(doubt) = &mut self.doubt else { return false };
        let is_first = doubt.asked_at.is_none();
        let asked_at = *doubt.asked_at.get_or_insert(own_offset);
        if acknowledged.iter().filter(|&&offset| offset > asked_at).count() >= doubt.replicas_needed
        {
            self.doubt = None;
        }
        is_first
    }

    /// The role is settled: by a change of role, or by an operator.
    pub fn dismiss(&mut self, now: Now) {
        (self.doubt, self.stalled_at_us, self.last_seen) = (None, None, now);
    }

    /// A grace period of 0 turns this guard off too.
    pub fn pause(&self, grace_ms: i64, now: Now) -> Option<Pause> {
        let doubt = self.doubt.filter(|_| grace_ms > 0)?;
        Pause::after(Reason::Stall, doubt.since_us, grace_ms.max(MIN_DOUBT_MS), now)
    }

    fn begin_doubt(&mut self, now: Now) {
        let replicas_needed =
            self.doubt.map_or(0, |doubt| doubt.replicas_needed).max(self.replicas);
        self.doubt = Some(Doubt { since_us: now.steady_us, replicas_needed, asked_at: None });
    }
}
