//! Everything that outlasts one operation: waits, their answers, and the leases to remember.
//!
//! Commands come in as methods that take a [`Site`]. Each, and each visit, is followed by the
//! [`Scheduler::next_attempt`]s. In between, whoever drives the scheduler:
//! - calls [`Scheduler::step`] and makes the [`Scheduler::due_visits`] at [`Scheduler::next_us`];
//! - unblocks the calls that [`Scheduler::end_turn`] gives, and sends each its [`Scheduler::reply`];
//! - writes the [`Scheduler::take_notes`] to a file, and says how far they are [`Scheduler::confirm`]ed.
//!
//! Only commands and visits write keys. No method's work grows with the number of waits or leases,
//! unless it says so.

mod books;
mod commands;
mod counters;
mod delivery;
mod inboxes;
mod joint;
mod letter;
mod lines;
mod long_leases;
mod outbox;
mod recovery;
mod review;
mod roster;
mod site;
mod turns;
mod upkeep;

use books::Books;
pub use counters::Counters;
pub use delivery::Reply;
pub use inboxes::Address;
pub use joint::Grants;
pub use letter::{Letter, News};
pub use recovery::Recovery;
pub use roster::Note;
pub use site::{Caller, Gauges, Lookout, Obstacle, Response, Site};

#[derive(Default)]
pub struct Scheduler {
    books: Books,
}
