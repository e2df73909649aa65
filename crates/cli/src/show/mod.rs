//! What the output looks like.

pub mod json;
pub mod prometheus;
pub mod table;
pub mod text;
pub mod time;
