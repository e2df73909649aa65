//! One server, for the tools that watch a set-up.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use redis::{Cmd, Value, cmd, from_redis_value};

use crate::call::Call;
use crate::error::{Error, Result};
use crate::network::Node;
use crate::reply::{Fields, module_version};

/// One primary or replica. Its calls go to it alone, and don't wait for it to come back.
#[derive(Clone)]
pub struct Server(pub(crate) Arc<Node>);

/// A semaphore that has waiters.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Queue {
    /// The semaphore.
    pub name: BString,
    /// How many wait.
    pub waiters: u64,
    /// The longest that any of them has waited.
    pub waited: Duration,
    /// Permits in use.
    pub used: u64,
    /// The limit, if one is known.
    pub limit: Option<u64>,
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
    /// Its host and port, or its socket's path.
    pub fn address(&self) -> String {
        self.0.address().to_string()
    }

    /// The version of its semaphore module, such as `0.2.0`, if it has one.
    pub fn module_version(&self) -> Call<Result<Option<String>>> {
        self.ask(cmd("HELLO"), module_version)
    }

    /// The fields of these sections of `INFO`.
    pub fn info(&self, sections: &[&str]) -> Call<Result<HashMap<String, String>>> {
        self.ask(cmd("INFO").arg(sections).take(), |reply| {
            let text = BString::new(from_redis_value(reply)?).to_string();
            let fields = text.lines().filter_map(|line| line.split_once(':'));
            Ok(fields.map(|(field, value)| (field.into(), value.into())).collect())
        })
    }

    /// The settings whose names match these patterns.
    pub fn settings(&self, patterns: &[&str]) -> Call<Result<BTreeMap<String, String>>> {
        self.ask(cmd("CONFIG").arg("GET").arg(patterns).take(), |reply| {
            Ok(from_redis_value(reply)?)
        })
    }

    /// Up to `most` (1 to 10,000) of its semaphores that have waiters, longest wait first.
    pub fn queues(&self, most: u32) -> Call<Result<Vec<Queue>>> {
        let queues = self.ask(cmd("SEM.QUEUES").arg(("COUNT", most)).take(), |reply| {
            let queues = from_redis_value::<Vec<Value>>(reply)?.into_iter();
            queues.map(|queue| Queue::read(Fields::of(queue)?)).collect()
        });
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

    /// Ends its grace periods, and says whether there was one. Holders that it doesn't know of may
    /// then work beside new ones.
    pub fn end_grace(&self) -> Call<Result<bool>> {
        self.ask(cmd("SEM.ENDGRACE"), |reply| Ok(from_redis_value(reply)?))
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
        let words = (command, key.as_ref(), "?", "?", "?");
        let Some(user) = user else {
            let outcome = self.ask(Cmd::new().arg(words).take(), Ok);
            return Call::new(async {
                match outcome.await {
                    Err(Error::Server { code, message }) if code == "NOPERM" => {
                        Ok(Permission::denied_by(&message))
                    }
                    Err(Error::Server { code, message }) if is_past_the_acl(&code, &message) => {
                        Ok(Permission::Granted)
                    }
                    outcome => outcome.map(|_| Permission::Granted),
                }
            });
        };
        self.ask(cmd("ACL").arg(("DRYRUN", user)).arg(words).take(), |reply| match reply {
            Value::Okay => Ok(Permission::Granted),
            denial => {
                Ok(Permission::denied_by(&BString::new(from_redis_value(denial)?).to_string()))
            }
        })
    }

    fn ask<T: Send + 'static>(
        &self,
        command: Cmd,
        read: fn(Value) -> Result<T>,
    ) -> Call<Result<T>> {
        let node = Arc::clone(&self.0);
        Call::in_background(async move { read(node.call_with_reconnect(&command).await?) })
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

impl Queue {
    fn read(mut fields: Fields) -> Result<Self> {
        Ok(Self {
            name: fields.bytes("name")?,
            waiters: fields.take("waiters")?,
            waited: fields.duration("waited")?.unwrap_or_default(),
            used: fields.take("used")?,
            limit: fields.take("limit")?,
        })
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Server").field(&self.address()).finish()
    }
}
