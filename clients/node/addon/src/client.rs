use std::convert::identity;

use napi::bindgen_prelude::Either;
use napi::{Error, Result};
use napi_derive::napi;
use redis_semaphore_client as core;

use crate::failure::Failure;
use crate::request::{self, Part, Wait};
use crate::status::{Details, GroupStatus, Listed, Standing, Status};
use crate::task::TaskId;

#[napi(catch_unwind)]
pub fn open(url: String) -> Either<Client, Failure> {
    match core::Client::open(&url) {
        Ok(client) => Either::A(Client(Some(client))),
        Err(error) => Either::B(error.into()),
    }
}

/// Each call names its semaphore, so that nothing else keeps a closed client's connections open.
#[napi]
pub struct Client(Option<core::Client>);

#[napi]
impl Client {
    #[napi]
    pub fn acquire(&self, first: Part, others: Vec<Part>, wait: Option<Wait>) -> Result<TaskId> {
        Ok(request::acquire(self.core()?, first, others, wait.unwrap_or_default()))
    }

    #[napi]
    pub fn status(&self, name: String) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.status(), Status::from))
    }

    #[napi]
    pub fn details(&self, name: String, count: u32) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.details(count), Details::from))
    }

    #[napi]
    pub fn standing(&self, name: String, owner: String) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.standing(owner), Standing::from))
    }

    #[napi]
    pub fn check(&self, name: String, owner: String, token: i64) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.check(owner, token as u64), identity))
    }

    #[napi]
    pub fn set_limit(&self, name: String, limit: i64) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.set_limit(limit as u64), identity))
    }

    #[napi]
    pub fn set_limit_if_unset(&self, name: String, limit: i64) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.set_limit_if_unset(limit as u64), identity))
    }

    #[napi]
    pub fn add_to_limit(&self, name: String, delta: i64) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.add_to_limit(delta), |limit| limit as f64))
    }

    #[napi]
    pub fn unset_limit(&self, name: String) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.unset_limit(), identity))
    }

    #[napi]
    pub fn group_status(&self, name: String, group: String) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.group(group).status(), GroupStatus::from))
    }

    #[napi]
    pub fn set_group_limit(&self, name: String, group: String, limit: i64) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.group(group).set_limit(limit as u64), identity))
    }

    #[napi]
    pub fn unset_group_limit(&self, name: String, group: String) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.group(group).unset_limit(), identity))
    }

    #[napi]
    pub fn revoke(&self, name: String, owner: String) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.revoke(owner), identity))
    }

    #[napi]
    pub fn evict(&self, name: String, owner: String) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.evict(owner), identity))
    }

    #[napi]
    pub fn reset(&self, name: String) -> Result<TaskId> {
        Ok(TaskId::map(self.semaphore(name)?.reset(), |ended| ended as f64))
    }

    #[napi]
    pub fn list(&self, pattern: String) -> Result<TaskId> {
        let convert = |found: Vec<_>| found.into_iter().map(Listed::from).collect::<Vec<_>>();
        Ok(TaskId::map(self.core()?.list(pattern), convert))
    }

    #[napi]
    pub fn idle(&self) -> Result<TaskId> {
        let idle = self.core()?.idle();
        Ok(TaskId::of(async {
            idle.await;
            Ok(())
        }))
    }

    #[napi]
    pub fn close(&mut self) {
        self.0 = None;
    }

    fn core(&self) -> Result<&core::Client> {
        self.0.as_ref().ok_or_else(|| Error::from_reason("the client is closed"))
    }

    fn semaphore(&self, name: String) -> Result<core::Semaphore> {
        Ok(self.core()?.semaphore(name))
    }
}
