//! The commands of a [`Stage`]. An acquire may name several semaphores, as `s,t*2`: one permit of `s` and
//! two of `t`.

use std::sync::Arc;

use redis_semaphore_core::scheduler::{Address, Caller, Letter, News, Response};
use redis_semaphore_core::{Error, Membership, Recipient, Request, Semaphore, Ttl};

use crate::memory::Memory;
use crate::rig::request;
use crate::stage::{Stage, name};

fn option<'a>(words: &[&'a str], key: &str) -> Option<&'a str> {
    words.iter().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

fn number(words: &[&str], key: &str) -> Option<i64> {
    option(words, key).map(|value| value.parse().unwrap())
}

fn ttl(words: &[&str]) -> Option<Ttl> {
    number(words, "ttl").map(Ttl::from_ms_or_minus_one)
}

fn address(inbox: &str) -> Address<'_> {
    Address { name: inbox.as_bytes(), user: b"default", db: 0 }
}

fn map<T, U>(response: Response<T>, change: impl FnOnce(T) -> U) -> Response<U> {
    match response {
        Response::Now(value) => Response::Now(change(value)),
        Response::Later(ticket) => Response::Later(ticket),
    }
}

impl Stage {
    pub fn command(&mut self, connection: u64, words: &[&str]) -> Result<Response<String>, Error> {
        let (now, names) = (self.keyspace.now, [name(words[1])]);
        let owner = words.get(2).map_or(&[][..], |owner| owner.as_bytes());
        let caller = Caller::new(Recipient::connection(connection), true);
        let mut plainly = |operation: &dyn Fn(&mut Semaphore<Memory>) -> i64| {
            let result = self.on(&names, |scheduler, sites| {
                scheduler.operate(&mut sites[0], |it| Ok(operation(it)))
            });
            result.map(|number| Response::Now(number.to_string()))
        };
        match words[0] {
            "reset" => plainly(&|it| it.reset()),
            "revoke" => plainly(&|it| it.revoke(owner, None).into()),
            "limit" => plainly(&|it| match option(words, "group") {
                Some(id) => {
                    it.limit_group(&id.as_bytes().into(), words[2].parse().ok(), false).into()
                }
                None => it.set_limit(words[2].parse().unwrap(), false).into(),
            }),
            "acquire" => self.acquire(owner, words, caller),
            "refresh" => {
                let response = self.on(&names, |scheduler, sites| {
                    scheduler.refresh(&mut sites[0], owner, (ttl(words), None), &caller, false)
                })?;
                Ok(map(response, |expiry| expiry.map_or("nil", |_| "ok").into()))
            }
            "resize" => {
                let wanted = (number(words, "permits").unwrap_or(1), None);
                let response = self.on(&names, |scheduler, sites| {
                    scheduler.resize(&mut sites[0], owner, wanted, &caller)
                })?;
                Ok(map(response, |held| held.map_or("nil".into(), |held| held.to_string())))
            }
            "release" => {
                let response = self.on(&names, |scheduler, sites| {
                    scheduler.release(&mut sites[0], owner, None, &caller)
                })?;
                Ok(map(response, |ended| if ended { "ok" } else { "nil" }.into()))
            }
            "listen" => {
                let wanted =
                    (number(words, "count").unwrap_or(1000) as usize, number(words, "block"));
                let response = self.scheduler.listen(connection, address(words[1]), wanted, now)?;
                Ok(map(response, |events| self.read_events(&events)))
            }
            other => panic!("no command {other}"),
        }
    }

    fn acquire(
        &mut self,
        owner: &[u8],
        words: &[&str],
        caller: Caller,
    ) -> Result<Response<String>, Error> {
        let inbox = option(words, "inbox")
            .map(|inbox| self.scheduler.find_inbox(address(inbox)))
            .transpose()?;
        let caller = Caller {
            recipient: inbox.unwrap_or(caller.recipient),
            block_ms: number(words, "block"),
            seniority_ms: number(words, "seniority").unwrap_or(0),
            ..caller
        };
        let plain = request(number(words, "limit").unwrap_or(1), 1000);
        let common = Request {
            ttl: ttl(words).unwrap_or(plain.ttl),
            priority: number(words, "priority").unwrap_or(0) as i32,
            slot: words.contains(&"slot"),
            binds: words.contains(&"bind"),
            ..plain
        };
        let part = |part: &str| {
            let (text, permits) = part.split_once('*').unwrap_or((part, ""));
            (
                name(text),
                Request {
                    permits: permits.parse().ok().or(number(words, "permits")),
                    ..common.clone()
                },
            )
        };
        let (names, mut requests): (Vec<_>, Vec<_>) = words[1].split(',').map(part).unzip();
        let limit = number(words, "grouplimit");
        requests[0].group = option(words, "group")
            .map(|id| Arc::new(Membership { id: id.as_bytes().into(), limit }));

        let response = self.on(&names, |scheduler, sites| -> Result<_, Error> {
            Ok(match sites {
                [site] => map(scheduler.acquire(site, owner, &requests[0], &caller)?, |grant| {
                    News::Answer(Ok(grant))
                }),
                _ => map(scheduler.acquire_all(sites, owner, &requests, &caller)?, |grants| {
                    grants.map_or(News::Answer(Ok(None)), News::Grants)
                }),
            })
        })?;
        Ok(match response {
            Response::Later(_) if inbox.is_some() => Response::Now("WAITING".into()),
            response => map(response, |news| self.read(&Letter::new(&names[0], owner, news))),
        })
    }
}
