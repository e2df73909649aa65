//! The node, driven as the module drives it, over keys and a disk in memory.
//!
//! The crate `redis-semaphore-memory` is the one driver, and checks the node's invariants after every input.

mod background;
mod confirming;
mod crowds;
mod inbox_transcripts;
mod journal;
mod model;
mod pacing;
mod properties;
mod schedules;
mod server;
mod several;
mod simulation;
mod stage;
mod steps;
mod tokens;
mod transcripts;
mod windows;
