//! The owners that the workers are using now, as an application would know them.

use std::collections::HashMap;

use crate::history::{Micros, Term};

struct Owner {
    longest: Term,
    /// When it must have stopped, once it is being revoked.
    deadline: Micros,
}

pub struct Owners {
    in_use: HashMap<String, Owner>,
    /// No lease that is asked for from now on is longer.
    pub longest_allowed: Term,
}

impl Default for Owners {
    fn default() -> Self {
        Self { in_use: HashMap::new(), longest_allowed: Term::Persist }
    }
}

impl Owners {
    /// Notes that this owner is about to ask for a lease, and gives the term that it may ask for.
    pub fn admit(&mut self, owner: &str, wanted: Term) -> Term {
        let term = wanted.min(self.longest_allowed);
        let new = Owner { longest: term, deadline: Micros::MAX };
        let owner = self.in_use.entry(owner.into()).or_insert(new);
        owner.longest = owner.longest.max(term);
        term
    }

    /// Gives the time by which it had to stop.
    pub fn retire(&mut self, owner: &str) -> Micros {
        self.in_use.remove(owner).map_or(Micros::MAX, |owner| owner.deadline)
    }

    pub fn is_in_use(&self, owner: &str) -> bool {
        self.in_use.contains_key(owner)
    }

    pub fn set_deadline(&mut self, owner: &str, deadline: Micros) {
        if let Some(owner) = self.in_use.get_mut(owner) {
            owner.deadline = owner.deadline.min(deadline);
        }
    }

    pub fn all_are_allowed(&self) -> bool {
        self.in_use.values().all(|owner| owner.longest <= self.longest_allowed)
    }
}
