//! The module in real deployments: through failovers, crashes, evictions, resharding and upgrades.

mod clock;
mod cluster;
mod crowds;
mod disk;
mod example_config;
mod grace;
mod inboxes;
mod journal;
mod leaks;
mod loading;
mod long_leases;
mod maxmemory;
mod pauses;
mod primary_lease;
mod released_files;
mod replication;
mod resharding;
mod restart;
mod sentinel;
mod several;
mod stall;
mod starts;
mod support;
mod switches;
mod upgrade;
mod voters;
