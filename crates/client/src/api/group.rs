use std::time::Duration;

use bstr::{BStr, BString};

use super::call::Call;
use super::handle::Target;
use crate::error::Result;
use crate::resp::{Command, Words, command};
use crate::status::GroupStatus;

/// One tenant of a semaphore, to inspect it, to pause it or to set its limit. Callers join it with
/// [`Request::group`](crate::Request::group).
#[derive(Clone, Debug)]
#[must_use]
pub struct Group {
    target: Target,
    id: BString,
}

impl Group {
    pub(crate) fn new(target: Target, id: BString) -> Self {
        Self { target, id }
    }

    /// The group's id.
    pub fn id(&self) -> &BStr {
        self.id.as_ref()
    }

    /// The group's limit and use, with the semaphore's.
    pub fn status(&self) -> Call<Result<GroupStatus>> {
        let command = self.command("SEM.STATUS", None::<u64>);
        self.target.clone().ask_and_read(command, |reply| {
            Ok(GroupStatus { status: reply.read()?, ..reply.read()? })
        })
    }

    /// Sets a lasting limit over its callers' own. 0 shuts the group out; lowering evicts nobody.
    pub fn set_limit(&self, limit: u64) -> Call<Result<()>> {
        self.target.clone().ask(self.command("SEM.SETLIMIT", limit))
    }

    /// Returns to its callers' own limits, and says whether one was set.
    pub fn unset_limit(&self) -> Call<Result<bool>> {
        self.target.clone().ask(self.command("SEM.UNSETLIMIT", None::<u64>))
    }

    /// Like [`Semaphore::pause`](crate::Semaphore::pause), for this group alone.
    pub fn pause(&self, length: Duration) -> Call<Result<Duration>> {
        let command = self.command("SEM.PAUSE", length);
        self.target.clone().ask_and_read(command, |reply| reply.read().map(Duration::from_millis))
    }

    /// Ends the group's pause.
    pub fn resume(&self) -> Call<Result<()>> {
        self.target.clone().ask(self.command("SEM.PAUSE", "OFF"))
    }

    fn command(&self, verb: &str, value: impl Words) -> Command {
        command![verb, &self.target.name, value, "GROUP", &self.id]
    }
}
