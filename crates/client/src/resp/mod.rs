//! The Redis protocol: commands out, replies in.
//!
//! A reply stays in the buffer that it was read into, and serde reads it from there straight into a struct.
//! A general parser, which first builds a tree of owned values, cost more than all the rest of the client.

mod command;
mod frames;
mod reply;

pub(crate) use command::command;
pub use command::{Command, Words, write_header, write_text};
pub use frames::Frames;
pub use reply::Reply;
