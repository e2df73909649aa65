//! The module in real deployments: through failovers, crashes, evictions, resharding and upgrades.

mod clock;
mod cluster;
mod example_config;
mod grace;
mod leaks;
mod maxmemory;
mod pauses;
mod replication;
mod resharding;
mod restart;
mod sentinel;
mod stall;
mod support;
mod upgrade;
