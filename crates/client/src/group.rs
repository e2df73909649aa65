use bstr::{BStr, BString};
use redis::Cmd;

use crate::call::Call;
use crate::error::Result;
use crate::reply::Fields;
use crate::status::GroupStatus;
use crate::target::Target;

/// One tenant of a semaphore, to inspect it or to set its limit. Callers join it with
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
        let reply = self.target.repeatable(self.command("SEM.STATUS", None));
        Call::new(async { GroupStatus::read(Fields::of(reply.await?)?) })
    }

    /// Sets a lasting limit over its callers' own. 0 pauses the group; lowering evicts nobody.
    pub fn set_limit(&self, limit: u64) -> Call<Result<()>> {
        self.target.repeatable(self.command("SEM.SETLIMIT", Some(limit)))
    }

    /// Returns to its callers' own limits, and says whether one was set.
    pub fn unset_limit(&self) -> Call<Result<bool>> {
        self.target.repeatable(self.command("SEM.UNSETLIMIT", None))
    }

    fn command(&self, verb: &str, limit: Option<u64>) -> Cmd {
        self.target.command(verb).arg(limit).arg(("GROUP", self.id.as_slice())).take()
    }
}
