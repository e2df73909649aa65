//! A fair, fenced, distributed semaphore as a Redis module.
//!
//! The core crate's `Node` makes every decision, and this crate only translates. Imports run downwards:
//! - [`commands`] register and check the commands, and [`lifecycle`] loads and unloads.
//! - [`driver`] owns the node, gives it the server's events, answers its questions and carries out its actions.
//! - [`store`] is a semaphore's keys, and [`disk`] the journal's files.
//! - [`server`] is the only unsafe code. It calls upwards only through the handlers given here.

mod commands;
mod disk;
mod driver;
mod lifecycle;
mod server;
mod settings;
mod store;

server::export!(server::Handlers {
    load: lifecycle::load,
    unload: lifecycle::unload,
    handle: driver::handle,
    overhear: driver::overhear,
    report: driver::report,
    sorted_set_suffix: store::OWNERS_SUFFIX,
});
