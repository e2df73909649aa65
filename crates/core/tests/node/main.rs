//! The node, driven as the module drives it, over keys and a disk in memory.
//!
//! `server.rs` is the one driver, which checks the node's invariants after every input.

mod background;
mod confirming;
mod crowds;
mod disk;
mod host;
mod inbox_transcripts;
mod journal;
mod memory;
mod model;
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
