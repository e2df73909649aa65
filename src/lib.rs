//! A fair, fenced, distributed semaphore as a Redis module.
//!
//! The core crate makes every decision. Here, imports run from top to bottom:
//! - [`commands`] parse, call the engine and reply; [`lifecycle`] loads and unloads.
//! - [`engine`] owns the core's machines, feeds them the server's events and carries out their actions.
//! - [`store`] is a semaphore's keys, [`journal`] the module's file, and [`reply`] the shapes of replies.
//! - [`server`] is the only unsafe code. It calls upwards only through the handlers given here.

mod clock;
mod commands;
mod engine;
mod journal;
mod lifecycle;
mod reply;
mod server;
mod settings;
mod store;
mod text;

server::export!(server::Handlers {
    load: lifecycle::load,
    unload: lifecycle::unload,
    handle: engine::handle,
    overhear: engine::overhear,
    report: engine::report,
});
