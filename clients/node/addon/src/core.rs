//! One client, with the Rust futures and the permits that belong to it.
//!
//! The event loop polls the futures itself. So cancelling one takes effect at once, and a worker thread that ends
//! drops them, with any permit that they had won. JavaScript knows both by numbers, which cost far less than
//! objects that wrap them.

use std::collections::VecDeque;
use std::future::ready;
use std::io;
use std::os::fd::IntoRawFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use napi::bindgen_prelude::Either;
use napi_derive::napi;
use redis_semaphore_binding::{self as binding, Failure, Result, duration};
use redis_semaphore_client::{Call, Client, Concern, Credentials, Error, Options, Permit, Share};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};
use slab::Slab;

use crate::permit::Held;
use crate::pipe::Pipe;

/// What [`Core::collect`] gives in place of a task's id.
const MESSAGE: f64 = -1.0;
const MORE_TO_COLLECT: f64 = -2.0;

/// What a task ends with.
enum Outcome {
    Number(u64),
    Json(String),
    Permit(Permit),
}

struct Task {
    future: Pin<Box<dyn Future<Output = Result<Outcome>>>>,
    waker: Waker,
}

#[napi]
pub struct Core {
    /// None once it is closed.
    client: Option<Client>,
    pipe: Arc<Pipe>,
    pipe_descriptor: i32,
    /// Their ids are small and used again, so that JavaScript can keep its side of them in an array.
    tasks: Slab<Task>,
    /// Those that `collect` has yet to poll.
    woken: VecDeque<usize>,
    permits: FxHashMap<i64, Held>,
    last_permit: i64,
}

/// `settings` has the options that are numbers, and says which of the functions the application has given.
#[napi(catch_unwind)]
pub fn open(url: String, settings: String) -> napi::Result<Either<Core, String>> {
    let settings: Value = serde_json::from_str(&settings).map_err(io::Error::other)?;
    let (reader, writer) = io::pipe()?;
    let pipe = Pipe::new(writer);
    Ok(match Client::open_with(&url, options(&settings, &pipe)) {
        Err(error) => Either::B(Box::<Failure>::from(error).to_json()),
        Ok(client) => Either::A(Core {
            client: Some(client),
            pipe,
            pipe_descriptor: reader.into_raw_fd(),
            tasks: Slab::new(),
            woken: VecDeque::new(),
            permits: FxHashMap::default(),
            last_permit: 0,
        }),
    })
}

fn options(settings: &Value, pipe: &Arc<Pipe>) -> Options {
    let warned = Arc::clone(pipe);
    let mut options = Options::default().on_warning(move |warning| {
        if matches!(warning.concern, Concern::Unfinished | Concern::GivenUp) {
            warned.tell(&json!({ "warning": warning.to_string() }));
        }
    });
    let provider = |function: &'static str| {
        let pipe = Arc::clone(pipe);
        move || {
            let login = pipe.ask(function, &json!([]))?;
            let field = |name: &str| login[name].as_str().map(str::to_owned);
            Ok(Credentials {
                username: field("username"),
                password: field("password").map(String::into_bytes),
            })
        }
    };
    if settings["credentials"] == true {
        options = options.credentials(provider("credentials"));
    }
    if settings["sentinelCredentials"] == true {
        options = options.sentinel_credentials(provider("sentinelCredentials"));
    }
    if settings["mapAddresses"] == true {
        let pipe = Arc::clone(pipe);
        options = options.map_addresses(move |(host, port)| {
            let mapped = pipe.ask("mapAddresses", &json!([{ "host": host, "port": port }]))?;
            serde_json::from_value(json!([mapped["host"], mapped["port"]]))
                .map_err(|_| "it must give { host, port }".into())
        });
    }
    if let Some(ms) = settings["socketTimeout"].as_f64() {
        options = options.socket_timeout(duration(ms));
    }
    options.first_contact(settings["firstContact"].as_f64().map_or(Duration::ZERO, duration))
}

/// Tasks. Each method that starts one gives its id.
#[napi]
impl Core {
    /// The end of the pipe that JavaScript must read, and close.
    #[napi]
    pub fn pipe(&self) -> i32 {
        self.pipe_descriptor
    }

    /// Polls the tasks that have been woken, and gives the id and the result of each that is over. A result is a
    /// number, or JSON of its `value` or its `failure`. An acquire gives its permit's id. Under [`MESSAGE`]
    /// come warnings and questions.
    ///
    /// A rate's grant is checked for its age here, and the work of one may stall the next. So the results end
    /// after each such grant, with [`MORE_TO_COLLECT`] if there is more once that work has begun.
    #[napi(catch_unwind)]
    pub fn collect(&mut self) -> Vec<Either<f64, String>> {
        let (woken, messages) = self.pipe.take();
        let mut results = Vec::with_capacity(2 * woken.len());
        results.extend(
            messages.into_iter().flat_map(|message| [Either::A(MESSAGE), Either::B(message)]),
        );
        self.woken.extend(woken);
        while let Some(id) = self.woken.pop_front() {
            let Some(Poll::Ready(outcome)) = self.tasks.get_mut(id).map(Task::poll) else {
                continue;
            };
            self.tasks.remove(id);
            let has_rate = matches!(&outcome, Ok(Outcome::Permit(permit)) if permit.shares().iter().any(Share::is_rate));
            let result = match outcome {
                // The module's numbers are below 2^53, so they need no `BigInt`.
                Ok(Outcome::Number(number)) => Either::A(number as f64),
                Ok(Outcome::Json(value)) => Either::B(format!("{{\"value\":{value}}}")),
                Ok(Outcome::Permit(permit)) => {
                    self.last_permit += 1;
                    self.permits.insert(self.last_permit, Held::new(permit));
                    Either::A(self.last_permit as f64)
                }
                Err(failure) => Either::B(format!("{{\"failure\":{}}}", failure.to_json())),
            };
            results.extend([Either::A(id as f64), result]);
            if has_rate && !self.woken.is_empty() {
                results.extend([Either::A(MORE_TO_COLLECT), Either::A(0.0)]);
                break;
            }
        }
        results
    }

    #[napi]
    pub fn cancel(&mut self, task: u32) {
        self.tasks.try_remove(task as usize);
    }

    #[napi]
    pub fn answer(&self, question: u32, answer: String) {
        self.pipe.answer(question, answer);
    }

    #[napi(catch_unwind)]
    pub fn acquire(&mut self, options: String, timeout_ms: Option<f64>) -> napi::Result<u32> {
        let request = binding::request(self.client()?, &options);
        Ok(self.start(
            async move { binding::acquire(request?, timeout_ms).await.map(Outcome::Permit) },
        ))
    }

    #[napi(catch_unwind)]
    pub fn perform(&mut self, order: String) -> napi::Result<u32> {
        let result = binding::perform(self.client()?.clone(), order);
        Ok(self.start(async { result.await.map(Outcome::Json) }))
    }

    #[napi]
    pub fn idle(&mut self) -> napi::Result<u32> {
        let idle = self.client()?.idle();
        Ok(self.start(async {
            idle.await;
            Ok(Outcome::Number(0))
        }))
    }

    #[napi]
    pub fn close(&mut self) {
        self.client = None;
        self.pipe.close();
    }

    /// For a thread that is ending: cancels the tasks, and releases the leases.
    #[napi]
    pub fn abandon(&mut self) {
        self.tasks.clear();
        self.permits.clear();
    }

    /// Blocks the thread until the last release has been answered, or for at most this long.
    #[napi]
    pub fn block_until_idle(&self, most_ms: f64) {
        let (Some(mut idle), began) = (self.client.as_ref().map(Client::idle), Instant::now())
        else {
            return;
        };
        let context = &mut Context::from_waker(Waker::noop());
        while Pin::new(&mut idle).poll(context).is_pending() && began.elapsed() < duration(most_ms)
        {
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn client(&self) -> napi::Result<&Client> {
        self.client.as_ref().ok_or_else(|| napi::Error::from_reason("the client is closed"))
    }

    /// The first poll sends the command. A task that is over by then still gives its result through the pipe.
    fn start(&mut self, future: impl Future<Output = Result<Outcome>> + 'static) -> u32 {
        let waker = self.pipe.waker(self.tasks.vacant_key());
        let mut task = Task { future: Box::pin(future), waker };
        if let Poll::Ready(outcome) = task.poll() {
            task.future = Box::pin(ready(outcome));
            task.waker.wake_by_ref();
        }
        self.tasks.insert(task) as u32
    }

    fn start_call<T: 'static>(
        &mut self,
        call: Option<Call<Result<T, Error>>>,
        number: fn(T) -> u64,
    ) -> u32 {
        self.start(async move {
            let call = call.ok_or_else(|| Error::Invalid("the lease has been released".into()))?;
            Ok(Outcome::Number(number(call.await?)))
        })
    }
}

/// Permits. A share goes by its position.
#[napi]
impl Core {
    #[napi]
    pub fn owner(&self, permit: i64) -> String {
        self.permit(permit).map(|permit| permit.owner().to_string()).unwrap_or_default()
    }

    #[napi]
    pub fn token(&self, permit: i64, share: u32) -> f64 {
        self.share(permit, share).map_or(0, Share::token) as f64
    }

    #[napi]
    pub fn slots(&self, permit: i64, share: u32) -> Vec<f64> {
        self.share(permit, share)
            .map_or(&[][..], Share::slots)
            .iter()
            .map(|&slot| slot as f64)
            .collect()
    }

    #[napi]
    pub fn permits(&self, permit: i64, share: u32) -> f64 {
        self.share(permit, share).map_or(0, Share::permits) as f64
    }

    #[napi]
    pub fn time_left(&self, permit: i64) -> f64 {
        self.permits.get(&permit).map_or(0.0, Held::time_left_ms)
    }

    /// The failure as JSON, if the lease is lost.
    #[napi]
    pub fn loss(&self, permit: i64) -> Option<String> {
        Some(Box::<Failure>::from(Error::Lost(self.permit(permit)?.loss()?)).to_json())
    }

    /// Fails when the lease is lost, and never ends otherwise. There is none once it has been released.
    #[napi]
    pub fn lost(&mut self, permit: i64) -> Option<u32> {
        let lost = self.permit(permit)?.lost();
        Some(self.start(async { Err(Error::Lost(lost.await).into()) }))
    }

    #[napi]
    pub fn refresh(&mut self, permit: i64) -> u32 {
        self.start_call(self.permit(permit).map(Permit::refresh), |()| 0)
    }

    #[napi]
    pub fn renew(&mut self, permit: i64) -> u32 {
        self.start_call(self.permit(permit).map(Permit::renew), |()| 0)
    }

    #[napi]
    pub fn resize(&mut self, permit: i64, share: u32, permits: i64) -> u32 {
        self.start_call(
            self.share(permit, share).map(|share| share.resize(permits as u64)),
            |held| held,
        )
    }

    #[napi]
    pub fn refund(&mut self, permit: i64, share: u32, permits: i64) -> u32 {
        self.start_call(self.share(permit, share).map(|share| share.refund(permits)), |held| held)
    }

    #[napi]
    pub fn settle(&mut self, permit: i64, share: u32, actual: i64) -> u32 {
        self.start_call(
            self.share(permit, share).map(|share| share.settle(actual as u64)),
            |cost| cost,
        )
    }

    /// A permit that has a rate stays until [`Self::forget`].
    #[napi]
    pub fn release(&mut self, permit: i64, after_ms: f64) -> u32 {
        let released = self.permits.get_mut(&permit).and_then(Held::take);
        if self.permits.get(&permit).is_some_and(|held| !held.has_rate()) {
            self.forget(permit);
        }
        self.start_call(released.map(|permit| permit.release_after(duration(after_ms))), |()| 0)
    }

    /// For work that never began.
    #[napi]
    pub fn give_back(&mut self, permit: i64) {
        if let Some(permit) = self.permits.remove(&permit).and_then(|mut held| held.take()) {
            permit.give_back();
        }
    }

    /// JavaScript can no longer reach the permit. A lease that it never released stays held.
    #[napi]
    pub fn forget(&mut self, permit: i64) {
        if self.permit(permit).is_none_or(|permit| permit.shares().iter().all(Share::is_rate)) {
            self.permits.remove(&permit);
        }
    }

    fn permit(&self, id: i64) -> Option<&Permit> {
        self.permits.get(&id)?.permit.as_ref()
    }

    /// After the release only a rate's is left.
    fn share(&self, id: i64, index: u32) -> Option<&Share> {
        let held = self.permits.get(&id)?;
        held.shares().get(index as usize).filter(|share| held.permit.is_some() || share.is_rate())
    }
}

impl Task {
    fn poll(&mut self) -> Poll<Result<Outcome>> {
        self.future.as_mut().poll(&mut Context::from_waker(&self.waker))
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        self.pipe.close();
    }
}
