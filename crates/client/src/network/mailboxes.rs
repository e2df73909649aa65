//! Sorts an inbox's events to the acquires that they are for. There is no I/O here.
//!
//! Replies and events come over different connections, so an event may overtake its acquire's
//! `WAITING`. Each `WAITING` has exactly one answer, and an owner's answers come in the order of its
//! acquires, which is enough to pair them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use bstr::BString;
use redis::Value;
use tokio::sync::mpsc::UnboundedSender;

use crate::error::{Error, Loss, Result};
use crate::reply::{Fields, grants};

/// What an event is addressed to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Addressee {
    pub name: BString,
    pub owner: BString,
}

/// What a blocking acquire would have replied.
pub type Answer = Result<Value>;

pub enum News {
    Queued,
    Answer(Box<Answer>),
    Notice(Notice),
}

/// Word that a lease is lost.
#[derive(Clone)]
pub struct Notice {
    pub name: BString,
    /// The server may have lost the token too.
    pub token: Option<u64>,
    pub loss: Loss,
}

/// One acquire. Its answer is addressed to its first name, and its notices to any.
#[derive(Clone)]
pub struct Reader {
    pub addressees: Arc<[Addressee]>,
    pub news: UnboundedSender<News>,
}

#[derive(Default)]
pub struct Mailboxes {
    boxes: HashMap<Addressee, Mailbox>,
    /// The tokens of grants whose acquire had been given up.
    pub unwanted: Vec<(Addressee, u64)>,
}

/// Unless callers choose the same owner id, it serves one acquire.
#[derive(Default)]
struct Mailbox {
    readers: Vec<Reader>,
    unanswered: VecDeque<Reader>,
    early_answers: VecDeque<Answer>,
}

impl Mailboxes {
    pub fn is_empty(&self) -> bool {
        self.boxes.is_empty()
    }

    /// Comes before the acquire is sent, since a notice may overtake its reply too.
    pub fn add_reader(&mut self, reader: &Reader) {
        for addressee in reader.addressees.iter() {
            self.boxes.entry(addressee.clone()).or_default().readers.push(reader.clone());
        }
    }

    /// Forgets the readers that have left, and a mailbox that expects nothing more.
    pub fn tidy(&mut self, addressee: &Addressee) {
        let Some(mailbox) = self.boxes.get_mut(addressee) else { return };
        mailbox.readers.retain(|reader| !reader.news.is_closed());
        let Mailbox { readers, unanswered, early_answers } = mailbox;
        if readers.is_empty() && unanswered.is_empty() && early_answers.is_empty() {
            self.boxes.remove(addressee);
        }
    }

    pub fn take_reply(&mut self, reader: Reader, reply: Answer) {
        if matches!(&reply, Ok(Value::SimpleString(status)) if status == "WAITING") {
            drop(reader.news.send(News::Queued));
            let addressee = reader.addressees[0].clone();
            self.boxes.entry(addressee.clone()).or_default().unanswered.push_back(reader);
            self.pair(addressee);
        } else {
            self.deliver(&reader, reply);
        }
    }

    pub fn take_event(&mut self, event: Value) -> Result<()> {
        let mut event = Fields::of(event)?;
        let addressee = Addressee { name: event.bytes("name")?, owner: event.bytes("owner")? };
        let answer = match event.take::<String>("event")?.as_str() {
            "granted" => Ok(event.take("grant")?),
            "refused" => Ok(Value::Nil),
            "failed" => Err(Error::from_text(&event.bytes("error")?.to_string())),
            "revoked" => return self.notify(&addressee, event, Loss::Revoked),
            "ended" => return self.notify(&addressee, event, Loss::Ended),
            _ => return Ok(()),
        };
        self.boxes.entry(addressee.clone()).or_default().early_answers.push_back(answer);
        self.pair(addressee);
        Ok(())
    }

    fn notify(&self, addressee: &Addressee, mut event: Fields, loss: Loss) -> Result<()> {
        let notice = Notice { name: addressee.name.clone(), token: event.take("token")?, loss };
        for reader in self.boxes.get(addressee).into_iter().flat_map(|mailbox| &mailbox.readers) {
            drop(reader.news.send(News::Notice(notice.clone())));
        }
        Ok(())
    }

    fn pair(&mut self, addressee: Addressee) {
        if let Some(Mailbox { unanswered, early_answers, .. }) = self.boxes.get_mut(&addressee)
            && !early_answers.is_empty()
            && let Some(reader) = unanswered.pop_front()
            && let Some(answer) = early_answers.pop_front()
        {
            self.tidy(&addressee);
            self.deliver(&reader, answer);
        }
    }

    fn deliver(&mut self, reader: &Reader, answer: Answer) {
        if !reader.news.is_closed() {
            drop(reader.news.send(News::Answer(answer.into())));
        } else if let Ok(grants) = answer.and_then(|reply| grants(reply, reader.addressees.len())) {
            for (addressee, mut grant) in reader.addressees.iter().zip(grants) {
                self.unwanted.extend(grant.take("token").map(|token| (addressee.clone(), token)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

    use super::*;

    fn text(text: &str) -> Value {
        Value::BulkString(text.into())
    }

    fn ann() -> Addressee {
        Addressee { name: "jobs".into(), owner: "ann".into() }
    }

    fn reader() -> (Reader, UnboundedReceiver<News>) {
        let (news, heard) = unbounded_channel();
        (Reader { addressees: [ann()].into(), news }, heard)
    }

    fn waiting() -> Answer {
        Ok(Value::SimpleString("WAITING".into()))
    }

    fn event(kind: &str, field: &str, value: Value) -> Value {
        let head = ["event", kind, "name", "jobs", "owner", "ann", field].map(text);
        Value::Array(head.into_iter().chain([value]).collect())
    }

    fn grant(token: i64) -> Value {
        Value::Array(vec![text("token"), Value::Int(token)])
    }

    fn answer(news: &mut UnboundedReceiver<News>) -> Option<Answer> {
        std::iter::from_fn(|| news.try_recv().ok()).find_map(|news| match news {
            News::Answer(answer) => Some(*answer),
            _ => None,
        })
    }

    #[test]
    fn one_owners_answers_pair_up_however_events_and_replies_interleave() {
        for steps in ["RREE", "RERE", "REER", "ERRE", "ERER", "EERR"] {
            let mut mailboxes = Mailboxes::default();
            let [(older, mut replaced), (newer, mut granted)] = [(); 2].map(|()| reader());
            let mut readers = vec![newer, older];
            let mut events = vec![
                event("granted", "grant", grant(7)),
                event("failed", "error", text("UNBLOCKED replaced")),
            ];
            for step in steps.chars() {
                match step {
                    'R' => mailboxes.take_reply(readers.pop().unwrap(), waiting()),
                    _ => mailboxes.take_event(events.pop().unwrap()).unwrap(),
                }
            }
            assert_eq!(answer(&mut replaced).unwrap().unwrap_err().code(), Some("UNBLOCKED"));
            assert_eq!(answer(&mut granted), Some(Ok(grant(7))), "{steps}");
            assert!(mailboxes.is_empty(), "{steps}");
        }
    }

    #[test]
    fn the_grant_of_an_abandoned_wait_is_given_back_and_not_to_the_next() {
        let mut mailboxes = Mailboxes::default();
        let ((abandoned, _), (next, mut news)) = (reader(), reader());
        mailboxes.take_reply(abandoned, waiting());
        mailboxes.tidy(&ann());
        mailboxes.take_reply(next, waiting());
        mailboxes.take_event(event("granted", "grant", grant(7))).unwrap();
        assert_eq!(answer(&mut news), None);
        assert!(mailboxes.unwanted == [(ann(), 7)]);
    }
}
