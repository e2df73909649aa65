//! A fair, fenced, distributed semaphore as a Redis module.
//!
//! The core crate's `Node` makes every decision, and this crate only translates. Imports run downwards:
//! - [`commands`] parse and check a command, and [`lifecycle`] loads and unloads.
//! - [`driver`] owns the node, gives it the server's events, answers its questions and carries out its actions.
//! - [`store`] is a semaphore's keys, [`disk`] the journal's files, and [`reply`] the shapes of replies.
//! - [`server`] is the only unsafe code. It calls upwards only through the handlers given here.

mod commands;
mod disk;
mod driver;
mod lifecycle;
mod reply;
mod server;
mod settings;
mod store;
mod text;

server::export!(server::Handlers {
    load: lifecycle::load,
    unload: lifecycle::unload,
    handle: driver::handle,
    overhear: driver::overhear,
    report: driver::report,
    sorted_set_suffix: store::OWNERS_SUFFIX,
});
