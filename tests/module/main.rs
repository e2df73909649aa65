//! The commands on one real server, by topic.

mod acl;
mod bad_input;
mod bind;
mod built_in;
mod docs;
mod fencing;
mod foreign_writes;
mod fuzz;
mod inboxes;
mod leases;
mod limits;
mod litter;
mod lua_clients;
mod packaging;
mod queueing;
mod races;
mod replication;
mod retries;
mod revoking;
mod settings;
mod status;
mod stored_format;
mod support;
mod undeliverable;
mod weights_and_slots;
