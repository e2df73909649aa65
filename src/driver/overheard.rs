//! The commands that the server gives modules no event for.
//!
//! These functions run for every command on the server, so the cheapest tests come first.

use redis_semaphore_core::Overheard;
use redis_semaphore_core::leadership::{GraceNotice, Hello, Position};

use crate::server::Words;
use crate::text::integer_in;

const HELLO_CHANNEL: &[u8] = b"__sentinel__:hello";

pub fn recognise(words: &Words) -> Option<Overheard> {
    let count = words.count();
    let command = (2..=4).contains(&count).then(|| words.get(0))?;
    let is = |name: &str| command.eq_ignore_ascii_case(name.as_bytes());
    match count {
        2 if is("PING") => GraceNotice::parse(words.get(1)).map(Overheard::GraceNotice),
        2 if is("SUBSCRIBE") && words.get(1) == HELLO_CHANNEL => Some(Overheard::SentinelConnected),
        3 if is("PUBLISH") && words.get(1) == HELLO_CHANNEL => {
            Hello::parse(words.get(2)).map(Overheard::SentinelHello)
        }
        3 if (is("SLAVEOF") || is("REPLICAOF")) && words.get(1).eq_ignore_ascii_case(b"NO") => {
            Some(Overheard::ReplicaOfNoOne)
        }
        4 if is("PSYNC") && words.get(3).eq_ignore_ascii_case(b"FAILOVER") => {
            let stream = str::from_utf8(words.get(1)).ok().filter(|id| id.len() <= 64)?.into();
            // It asks for the byte after its last.
            let offset = integer_in(words.get(2), 0..=i64::MAX)? - 1;
            Some(Overheard::FailoverRequest(Position { stream, offset }))
        }
        _ => None,
    }
}

pub fn is_resetstat(words: &Words) -> bool {
    words.count() == 2
        && words.get(0).eq_ignore_ascii_case(b"CONFIG")
        && words.get(1).eq_ignore_ascii_case(b"RESETSTAT")
}
