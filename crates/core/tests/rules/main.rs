//! The rules, run over keys in memory.

mod crowds;
mod inbox_transcripts;
mod memory;
mod model;
mod properties;
mod rig;
mod schedules;
mod stage;
mod tokens;
mod transcripts;
