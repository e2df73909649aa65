//! One server, for the tools that watch a set-up.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::time::Duration;

use bstr::BString;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::call::Call;
use super::handle::Handle;
use crate::discovery::{self, members};
use crate::error::{Error, Loss, Result};
use crate::fields;
use crate::hello::Hello;
use crate::layout::{Address, Peer};
use crate::resp::{Command, command};

/// One primary or replica. Its calls go to it alone, and don't wait for it to come back.
#[derive(Clone)]
pub struct Server {
    handle: Handle,
    pub(super) address: Address,
}

/// A semaphore that has waiters, or an old lease.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Queue {
    /// The semaphore.
    #[serde(serialize_with = "fields::text")]
    pub name: BString,
    /// How many wait.
    pub waiters: u64,
    /// The longest that any of them has waited.
    #[serde(deserialize_with = "fields::ms")]
    pub waited: Duration,
    /// Permits in use.
    pub used: u64,
    /// The limit, if one is known.
    pub limit: Option<u64>,
    /// The age of its oldest lease, if [that](Server::old_leases) was asked for.
    #[serde(default, deserialize_with = "fields::optional_ms")]
    pub held: Option<Duration>,
}

/// What an ACL says to a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    /// The user may run it.
    Granted,
    /// The user may not run this command at all.
    NotThisCommand,
    /// The user may not run it on this key.
    NotThisKey,
}

impl Server {
    pub(super) fn new(handle: Handle, address: Address) -> Self {
        Self { handle, address }
    }

    /// Its host and port, or its socket's path.
    pub fn address(&self) -> String {
        self.address.to_string()
    }

    /// The version of its semaphore module, such as `0.2.0`, if it has one.
    pub fn module_version(&self) -> Call<Result<Option<String>>> {
        let hello = self.ask::<Hello>(command!["HELLO"]);
        Call::new(async { Ok(hello.await?.module_version()) })
    }

    /// The fields of these sections of `INFO`.
    pub fn info(&self, sections: &[&str]) -> Call<Result<HashMap<String, String>>> {
        let (server, sections) =
            (self.clone(), Vec::from_iter(sections.iter().map(ToString::to_string)));
        Call::new(
            async move { members::info(server.handle.driver(), &server.address, &sections).await },
        )
    }

    /// The settings whose names match these patterns.
    pub fn settings(&self, patterns: &[&str]) -> Call<Result<BTreeMap<String, String>>> {
        let mut command = command!["CONFIG", "GET"];
        patterns.iter().for_each(|pattern| _ = command.add(pattern));
        self.ask(command)
    }

    /// Up to `most` (1 to 10,000) of its semaphores that have waiters, longest wait first.
    pub fn queues(&self, most: u32) -> Call<Result<Vec<Queue>>> {
        self.list(command!["SEM.QUEUES", "COUNT", most])
    }

    /// Up to `most` of its semaphores that have a lease of at least this age, oldest first.
    pub fn old_leases(&self, most: u32, age: Duration) -> Call<Result<Vec<Queue>>> {
        self.list(command!["SEM.QUEUES", "COUNT", most, "HELD", age])
    }

    fn list(&self, command: Command) -> Call<Result<Vec<Queue>>> {
        let queues = self.ask(command);
        let version = self.module_version();
        Call::new(async {
            match queues.await {
                // A server without any module doesn't know the command either.
                Err(Error::OldModule) => {
                    Err(version.await?.map_or(Error::NoModule, |_| Error::OldModule))
                }
                queues => queues,
            }
        })
    }

    /// The reply to `CLUSTER NODES`.
    pub fn cluster_nodes(&self) -> Call<Result<String>> {
        self.ask(command!["CLUSTER", "NODES"])
    }

    /// Acquires, refreshes and releases a lease on this name, without any retry. So it fails if a
    /// client would, whatever the cause.
    pub fn probe(&self, name: &str, ttl: Duration) -> Call<Result<()>> {
        let owner = format!("{}{:x}", self.handle.owner_prefix(), rand::random::<u64>());
        let lease = (name, owner.as_str());
        // The limit leaves room for any number of tools that watch at once.
        let acquire =
            command!["SEM.ACQUIRE", name, "OWNER", lease.1, "TTL", ttl, "LIMIT", 1_000_000u32];
        let steps = [acquire, command!["SEM.REFRESH", lease], command!["SEM.RELEASE", lease]];
        let steps = steps.map(|step| self.ask::<Option<IgnoredAny>>(step));
        Call::new(async {
            for step in steps {
                step.await?.ok_or(Error::Lost(Loss::Ended))?;
            }
            Ok(())
        })
    }

    /// Ends its grace periods, and says whether there was one. Holders that it doesn't know of may
    /// then work beside new ones.
    pub fn end_grace(&self) -> Call<Result<bool>> {
        self.ask(command!["SEM.ENDGRACE"])
    }

    /// Whether `user`, or else the URL's own, may run a `SEM.*` command that takes options on this
    /// key. It changes nothing. To ask about another user takes `ACL DRYRUN`.
    pub fn permission(
        &self,
        user: Option<&str>,
        command: &str,
        key: impl AsRef<[u8]>,
    ) -> Call<Result<Permission>> {
        if !command.to_uppercase().starts_with("SEM.") {
            let mistake = Error::Invalid(format!("{command} is no command of the module"));
            return Call::new(async { Err(mistake) });
        }
        // The server checks the ACL first. If that allows the command, the module refuses the `?`
        // arguments, which no command takes, so nothing changes.
        let words = ((command, key.as_ref()), ("?", ("?", "?")));
        let Some(user) = user else {
            let outcome = self.ask::<()>(command![words]);
            return Call::new(async {
                match outcome.await {
                    Err(Error::Server { code, message }) if code == "NOPERM" => {
                        Ok(Permission::denied_by(&message))
                    }
                    Err(Error::Server { code, message }) if is_past_the_acl(&code, &message) => {
                        Ok(Permission::Granted)
                    }
                    outcome => outcome.map(|()| Permission::Granted),
                }
            });
        };
        let verdict = self.ask::<String>(command!["ACL", "DRYRUN", user, words]);
        Call::new(async {
            Ok(match verdict.await?.as_str() {
                "OK" => Permission::Granted,
                denial => Permission::denied_by(denial),
            })
        })
    }

    pub(super) fn ask<T: DeserializeOwned + Send + 'static>(
        &self,
        command: Command,
    ) -> Call<Result<T>> {
        let Self { handle, address } = self.clone();
        Call::new(
            async move { discovery::ask(handle.driver(), Peer::data(&address), command).await },
        )
    }
}

/// The server checks the login and the number of arguments before the ACL, and all else after it.
fn is_past_the_acl(code: &str, message: &str) -> bool {
    !matches!(code, "NOAUTH" | "WRONGPASS") && !message.starts_with("wrong number of arguments")
}

impl Permission {
    /// Reads a denial from its start, since a key's name may be quoted further on. Redis 7.0 says
    /// "this user has", and later servers "User NAME has".
    pub(crate) fn denied_by(message: &str) -> Self {
        match message.splitn(3, ' ').nth(2) {
            Some(rest) if rest.starts_with("has no permissions to run ") => Self::NotThisCommand,
            _ => Self::NotThisKey,
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Server").field(&self.address()).finish()
    }
}
