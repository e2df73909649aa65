//! A fair, fenced, distributed semaphore as a Redis module.
//!
//! A command flows one way: [`commands`] parses it, the core crate applies the rules to the keys in
//! [`store`], and [`waiters`] wakes whoever was granted. [`failover`] says when nothing may be
//! granted. The keys are the only truth: [`state`] holds just what belongs to connections, and counters.
//!
//! The server enters through [`server`], the only unsafe code, and [`lifecycle`] routes its events.

mod clock;
mod commands;
mod failover;
mod lifecycle;
mod metrics;
mod server;
mod settings;
mod state;
mod store;
mod waiters;
