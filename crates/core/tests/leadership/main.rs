//! When a server may grant: a transcript for each rule.

mod cluster;
mod grace;
mod replicas;
mod rig;
mod sentinels;
mod standbys;
mod switches;
