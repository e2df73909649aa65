use proptest::test_runner::{Config, RngSeed};
use redis_semaphore_core::{
    Admission, Answer, Grant, Now, Pause, Queue, Request, Semaphore, Status, Ticket, TokenFloor,
    Ttl, UnixMs, View,
};

use crate::memory::Memory;

pub const START: Now = Now { unix_us: 1_800_000_000_000_000, steady_us: 0 };

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn request(limit: i64, ttl_ms: i64) -> Request {
    Request {
        limit: Some(limit),
        ttl: Ttl::Millis(ttl_ms),
        permits: None,
        priority: 0,
        only_if_new: false,
        slot: false,
    }
}

/// Does for one semaphore what the module does: keeps its queue, its clock and its timer.
pub struct Rig {
    pub memory: Memory,
    pub queue: Queue,
    pub tokens: TokenFloor,
    pub now: Now,
    pub pause: Option<Pause>,
    pub answers: Vec<(Ticket, Answer)>,
    wake_at: Option<UnixMs>,
}

impl Rig {
    pub fn new() -> Self {
        let (memory, queue, tokens, answers) = Default::default();
        Self { memory, queue, tokens, now: START, pause: None, answers, wake_at: None }
    }

    pub fn run<T>(&mut self, operation: impl FnOnce(&mut Semaphore<Memory>) -> T) -> T {
        let mut semaphore = Semaphore::open(
            &mut self.memory,
            &mut self.queue,
            &mut self.tokens,
            self.now,
            self.pause,
        )
        .unwrap();
        let outcome = operation(&mut semaphore);
        let effects = semaphore.finish();
        self.wake_at = effects.wake_at;
        self.answers
            .extend(effects.answers.into_iter().map(|(waiter, answer)| (waiter.ticket, answer)));
        outcome
    }

    pub fn settle(&mut self) {
        self.run(|semaphore| semaphore.reclaim([]));
    }

    /// Moves both clocks, and settles only as often as the rules asked to be woken.
    pub fn advance(&mut self, ms: i64) {
        self.now = Now {
            unix_us: self.now.unix_us + ms * 1000,
            steady_us: self.now.steady_us + ms * 1000,
        };
        self.memory.expire_keys(self.now.unix_ms());
        while self.wake_at.is_some_and(|wake_at| wake_at <= self.now.unix_ms()) {
            self.settle();
        }
    }

    #[track_caller]
    pub fn take(&mut self, owner: &str, request: Request) -> Grant {
        match self.run(|semaphore| semaphore.acquire(owner.as_bytes(), &request, None)) {
            Ok(Admission::Granted(grant)) => grant,
            other => panic!("{owner} was not granted: {other:?}"),
        }
    }

    pub fn view(&mut self) -> View<'_, Memory> {
        View::open(&mut self.memory, self.now).unwrap()
    }

    pub fn status(&mut self) -> Status {
        self.view().status().unwrap()
    }
}
