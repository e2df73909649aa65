//! The rules, run over keys in memory.

mod commands;
mod crowds;
mod inbox_transcripts;
mod memory;
mod model;
mod properties;
mod rig;
mod schedules;
mod several;
mod stage;
mod steps;
mod tokens;
mod transcripts;
