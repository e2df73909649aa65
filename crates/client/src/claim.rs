//! What one acquire asks for, and the commands that say so.

use std::sync::LazyLock;
use std::time::Duration;

use bstr::BString;
use redis::Cmd;

use crate::target::Target;

static HOST: LazyLock<String> =
    LazyLock::new(|| gethostname::gethostname().to_string_lossy().into_owned());

#[derive(Debug)]
pub struct Claim {
    pub target: Target,
    pub owner: BString,
    /// Nobody else can have an owner id that we made up.
    pub owner_is_unique: bool,
    pub only_if_new: bool,
    pub limit: Option<u64>,
    pub ttl: Option<Duration>,
    pub permits: Option<u64>,
    pub priority: Option<i32>,
    pub seniority: Duration,
    pub bind: bool,
    pub persist: bool,
    pub slot: bool,
}

impl Claim {
    pub fn new(target: Target, limit: Option<u64>, ttl: Option<Duration>) -> Self {
        let owner = format!("{}:{}:{:016x}", *HOST, std::process::id(), rand::random::<u64>());
        Self {
            target,
            owner: owner.into(),
            owner_is_unique: true,
            only_if_new: false,
            limit,
            ttl,
            permits: None,
            priority: None,
            seniority: Duration::ZERO,
            bind: false,
            persist: false,
            slot: false,
        }
    }

    pub fn acquire_command(&self, block_ms: Option<u64>) -> Cmd {
        let flag = |is_set: bool, word| is_set.then_some(word);
        let mut command = self.target.command("SEM.ACQUIRE");
        command
            .arg(("OWNER", self.owner.as_slice()))
            .arg(self.limit.map(|limit| ("LIMIT", limit)))
            .arg(self.ttl.filter(|_| !self.persist).map(|ttl| ("TTL", ttl.as_millis())))
            .arg(block_ms.map(|ms| ("BLOCK", ms)))
            .arg(self.permits.map(|permits| ("PERMITS", permits)))
            .arg(self.priority.map(|priority| ("PRIORITY", priority)))
            .arg(flag(self.persist, "PERSIST"))
            .arg(flag(self.only_if_new, "NX"))
            .arg(flag(self.slot, "SLOT"))
            .arg(flag(self.bind, "BIND"));
        command
    }

    /// It names the length, because the deadline rests on it and anyone may have changed it.
    pub fn refresh_command(&self, token: u64, ttl: Option<Duration>) -> Cmd {
        let mut command = self.target.command("SEM.REFRESH");
        command.arg(self.owner.as_slice()).arg(("TOKEN", token));
        match ttl {
            Some(ttl) => command.arg(("TTL", ttl.as_millis().max(1))).take(),
            None => command.arg("PERSIST").take(),
        }
    }

    /// With a token, it ends only that grant; without, also a wait.
    pub fn release_command(&self, token: Option<u64>) -> Cmd {
        let mut command = self.target.command("SEM.RELEASE");
        command.arg(self.owner.as_slice()).arg(token.map(|token| ("TOKEN", token))).take()
    }
}
