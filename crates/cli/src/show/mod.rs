//! What the output looks like.

pub mod json;
pub mod prometheus;
mod readings;
pub mod table;
pub mod text;
pub mod time;

pub use readings::{FindingReading, NodeReading, Overview, Scrape, SemaphoreReading};
