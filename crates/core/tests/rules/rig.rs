use proptest::test_runner::{Config, RngSeed};
use redis_semaphore_core::{
    Admission, Answer, Call, Error, Grant, Name, Now, Pause, Queue, Recipient, Repair, Request,
    Semaphore, Status, Terms, Ticket, TokenFloor, Ttl, UnixMs, View,
};

use crate::memory::Memory;

pub const START: Now = Now { unix_us: 1_800_000_000_000_000, steady_us: 0, lag_ms: 0 };
pub const DEFAULT_TTL: Ttl = Ttl::Millis(30);

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn request(limit: i64, ttl_ms: i64) -> Request {
    Request::new(Some(limit), Ttl::Millis(ttl_ms))
}

pub fn call(ticket: Ticket) -> Call {
    let (name, recipient) = (Name::new(0, b"s"), Recipient::connection(1));
    Call { ticket, name, recipient, times_out_at_us: i64::MAX, joint: None }
}

/// Does for one semaphore what the scheduler does: keeps its queue, its clock and its timer.
pub struct Rig {
    pub memory: Memory,
    pub queue: Queue,
    pub tokens: TokenFloor,
    pub now: Now,
    pub pause: Option<Pause>,
    pub answers: Vec<(Ticket, Answer)>,
    wake_at: Option<UnixMs>,
    repair: Option<Repair>,
}

impl Rig {
    pub fn new() -> Self {
        let (memory, queue, tokens, answers) = Default::default();
        Self {
            memory,
            queue,
            tokens,
            now: START,
            pause: None,
            answers,
            wake_at: None,
            repair: None,
        }
    }

    pub fn run<T>(&mut self, operation: impl FnOnce(&mut Semaphore<Memory>) -> T) -> T {
        let (now, pause) = (self.now, self.pause);
        let terms =
            Terms { now, pause, default_ttl: DEFAULT_TTL, ordinary_ms: i64::MAX, plain_from: None };
        let (memory, queue, tokens) = (&mut self.memory, &mut self.queue, &mut self.tokens);
        let mut semaphore = Semaphore::open(memory, queue, self.repair, tokens, &terms).unwrap();
        let outcome = operation(&mut semaphore);
        let effects = semaphore.finish();
        (self.wake_at, self.repair) = (effects.wake_at, effects.repair);
        let answers =
            effects.answers.iter().map(|(waiter, answer)| (waiter.call.ticket, answer.clone()));
        let reset = effects.reset.iter().flat_map(Queue::iter);
        self.answers
            .extend(answers.chain(reset.map(|waiter| (waiter.call.ticket, Err(Error::Reset)))));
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
            ..self.now
        };
        self.memory.expire_keys(self.now.unix_ms());
        while self.wake_at.is_some_and(|wake_at| wake_at <= self.now.unix_ms()) {
            self.settle();
        }
    }

    #[track_caller]
    pub fn take(&mut self, owner: &str, request: &Request) -> Grant {
        match self.run(|semaphore| {
            semaphore.acquire(owner.as_bytes(), request, 0, call(Ticket(u64::MAX)), false)
        }) {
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
