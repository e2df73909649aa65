//! When a server may grant: a transcript for each rule, and a simulation of whole deployments.

mod cluster;
mod grace;
mod replicas;
mod rig;
mod sentinels;
mod simulation;
mod switches;
