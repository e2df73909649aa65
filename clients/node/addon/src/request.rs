//! An acquire's options, as JavaScript gives them. Durations are milliseconds.

use std::time::Duration;

use napi_derive::napi;
use redis_semaphore_client::{Client, Request, Semaphore};

use crate::permit::Permit;
use crate::task::TaskId;

/// One name in a wait.
#[napi(object, object_to_js = false)]
pub struct Part {
    pub name: String,
    pub mutex: Option<bool>,
    pub limit: Option<i64>,
    pub ttl: Option<i64>,
    /// Only a rate limiter has one.
    pub window: Option<i64>,
    pub permits: Option<i64>,
    pub slot: Option<bool>,
}

/// The options of the wait as a whole.
#[napi(object, object_to_js = false)]
#[derive(Default)]
pub struct Wait {
    pub timeout: Option<i64>,
    pub priority: Option<i32>,
    pub seniority: Option<i64>,
    pub group: Option<String>,
    pub group_limit: Option<i64>,
    pub label: Option<String>,
    pub owner: Option<String>,
    pub new_owner: Option<String>,
    pub bind: Option<bool>,
    pub persist: Option<bool>,
}

pub fn acquire(client: &Client, first: Part, others: Vec<Part>, wait: Wait) -> TaskId {
    let only_rates = first.window.is_some() && others.iter().all(|part| part.window.is_some());
    // `persist` is applied only to the semaphores of a wait. If there are none, it is applied to
    // the rates, so that the client refuses it instead of it being ignored.
    let configure = |request: Request, part: &Part| {
        request
            .with(part.permits, |it, permits| it.permits(permits as u64))
            .when(part.slot, Request::slot)
            .when(wait.persist.filter(|_| part.window.is_none() || only_rates), Request::persist)
    };
    let request = configure(first.semaphore(client).request(), &first);
    let request = others
        .iter()
        .fold(request, |request, part| configure(request.and(part.semaphore(client)), part))
        .with(wait.priority, Request::priority)
        .with(wait.seniority.map(millis), Request::seniority)
        .with(wait.group, Request::group)
        .with(wait.group_limit, |it, limit| it.group_limit(limit as u64))
        .with(wait.label, Request::label)
        .with(wait.owner, Request::owner)
        .with(wait.new_owner, Request::new_owner)
        .when(wait.bind, Request::bind);
    let rates = Vec::from_iter([first].iter().chain(&others).map(|part| part.window.is_some()));
    match wait.timeout {
        None => TaskId::map(request.acquire(), move |permit| Permit::new(permit, rates)),
        Some(ms) => {
            let acquire = request.acquire_or_refusal(millis(ms));
            TaskId::of(async { Ok(Permit::new(acquire.await??, rates)) })
        }
    }
}

impl Part {
    fn semaphore(&self, client: &Client) -> Semaphore {
        let (name, limit) = (&self.name, self.limit.map(|limit| limit as u64));
        match (self.mutex, limit.zip(self.window)) {
            (Some(true), _) => client.mutex(name).semaphore().clone(),
            (_, Some((limit, ms))) => {
                client.rate_limiter(name, limit, millis(ms)).semaphore().clone()
            }
            _ => client.semaphore(name).with(limit, Semaphore::limit),
        }
        .with(self.ttl.map(millis), Semaphore::ttl)
    }
}

fn millis(ms: i64) -> Duration {
    Duration::from_millis(ms as u64)
}

/// Applies a builder's method only if its option was given.
trait Builder: Sized {
    fn with<T>(self, option: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match option {
            Some(value) => set(self, value),
            None => self,
        }
    }

    fn when(self, flag: Option<bool>, set: impl FnOnce(Self) -> Self) -> Self {
        if flag == Some(true) { set(self) } else { self }
    }
}

impl<T> Builder for T {}
