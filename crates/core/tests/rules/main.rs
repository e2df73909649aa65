//! The rules, run over keys in memory.

mod crowds;
mod memory;
mod model;
mod properties;
mod rig;
mod tokens;
