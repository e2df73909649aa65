use std::collections::BTreeMap;
use std::sync::Arc;

use super::Note;
use crate::{Lease, Name, Token};

/// What an earlier run's notes come to.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Recovery {
    pub held: BTreeMap<(Name, Arc<[u8]>), Lease>,
    /// Grants that an older snapshot may bring back.
    pub ended: Vec<(Name, Arc<[u8]>, Token)>,
}

impl Recovery {
    pub fn add(&mut self, note: Note) {
        match note {
            Note::Held(name, owner, lease) => _ = self.held.insert((name, owner), lease),
            Note::Dropped(name, owner, token) => self.end(name, owner, token),
            Note::Reset(name) => {
                let rest = self.held.range((name.clone(), Arc::default())..);
                let of_name = rest.take_while(|(id, _)| id.0 == name);
                let all: Vec<_> =
                    of_name.map(|(id, lease)| (id.clone(), lease.record.token)).collect();
                all.into_iter().for_each(|((name, owner), token)| self.end(name, owner, token));
            }
            Note::Complete => {}
        }
    }

    fn end(&mut self, name: Name, owner: Arc<[u8]>, token: Option<Token>) {
        self.held.remove(&(name.clone(), Arc::clone(&owner)));
        self.ended.extend(token.map(|token| (name, owner, token)));
    }
}
