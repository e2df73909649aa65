//! An acquire of one semaphore or several, and what its answer means.

use std::sync::Arc;

use itertools::Itertools;
use testbed::Reply;

use crate::history::{Grant, Group, MS, Semaphore, Ttl};
use crate::route::Exchange;

#[derive(Clone)]
pub struct Request {
    pub parts: Vec<Part>,
    pub owner: String,
    pub ttl: Ttl,
    /// It takes no lease, and counts for as long as `ttl` in a window.
    pub is_window: bool,
    /// It applies to the first part.
    pub group: Option<Group>,
    /// Further options for the whole call.
    pub options: String,
}

/// What is asked of one semaphore.
#[derive(Clone)]
pub struct Part {
    pub semaphore: Arc<Semaphore>,
    pub permits: i64,
    pub wants_slots: bool,
}

pub enum Outcome {
    /// A grant for each part. They count once they have been given to `Client::stop_holding`.
    Granted(Vec<Grant>),
    Busy,
    /// An error, or no reply. The server may have made the leases all the same.
    Failed,
}

impl Request {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|part| &*part.semaphore.name)
    }

    pub fn line(&self) -> String {
        let Self { parts, owner, ttl, is_window, group, options } = self;
        let length = match ttl {
            Ttl::Ms(window_ms) if *is_window => format!("WINDOW {window_ms}"),
            _ => ttl.option(),
        };
        let group = group.map(|Group { id, limit }| format!("GROUP {id} GROUPLIMIT {limit}"));
        let common = format!("OWNER {owner} {length} {} {options}", group.unwrap_or_default());
        let names = self.names().join(" ");
        if let [part] = &parts[..] {
            return format!("SEM.ACQUIRE {names} {common} {}", part.options());
        }
        let each = |part: &Part| format!("FOR {} {}", part.semaphore.name, part.options());
        format!(
            "SEM.MACQUIRE {} {names} {common} {}",
            parts.len(),
            parts.iter().map(each).join(" ")
        )
    }

    /// Panics at a reply that grants other than what was asked for, which ends the trial.
    pub fn outcome(&self, Exchange { port, sent, received, reply }: Exchange) -> Outcome {
        if reply.is_nil() {
            return Outcome::Busy;
        }
        let replies = if self.parts.len() == 1 { &[reply][..] } else { reply.list() };
        let mut group = self.group;
        let grant = |(part, reply): (&Part, &Reply)| {
            let not_before = sent + reply["waited"].int() * MS;
            let slots = reply.get("slots").map_or(&[][..], Reply::list);
            assert_eq!(slots.len() as i64, part.permits * i64::from(part.wants_slots), "{reply:?}");
            Grant {
                semaphore: Arc::clone(&part.semaphore),
                owner: self.owner.clone(),
                permits: part.permits,
                resized: Vec::new(),
                ttl: self.ttl,
                group: group.take(),
                slots: slots.iter().map(Reply::int).collect(),
                token: reply["token"].int(),
                port,
                not_before,
                received,
                until: self.ttl.end(not_before),
                refreshed: Vec::new(),
                refused_at: None,
            }
        };
        Outcome::Granted(self.parts.iter().zip_eq(replies).map(grant).collect())
    }
}

impl Part {
    fn options(&self) -> String {
        let slot = if self.wants_slots { "SLOT" } else { "" };
        format!("LIMIT {} PERMITS {} {slot}", self.semaphore.limit, self.permits)
    }
}
