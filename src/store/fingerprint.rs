use redis_semaphore_core::Summary;

use super::{Keys, Name};
use crate::server::{Context, Key, Mode};

/// Enough of a semaphore's keys to tell that another program may have made room in them.
#[derive(Clone, Copy, PartialEq)]
pub struct Fingerprint {
    owners: i64,
    first_expiry: Option<f64>,
    /// The last expiry and the number of fields. Only a set limit or weights make them matter.
    details: Option<(Option<f64>, i64)>,
}

impl Fingerprint {
    pub fn of(keys: &Keys, summary: &Summary) -> Self {
        let details_matter = summary.set_limit.is_some() || summary.extra_permits > 0;
        Self::read(&keys.owners, details_matter.then_some(&keys.details))
    }

    pub fn still_matches(&self, context: &Context, name: &Name) -> bool {
        let details = self.details.map(|_| Key::open(context, name.details(), Mode::Peek));
        *self == Self::read(&Key::open(context, name.owners(), Mode::Peek), details.as_ref())
    }

    fn read(owners: &Key, details: Option<&Key>) -> Self {
        Self {
            owners: owners.length(),
            first_expiry: owners.lowest_score(),
            details: details.map(|details| (owners.highest_score(), details.length())),
        }
    }
}
