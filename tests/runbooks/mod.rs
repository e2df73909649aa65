//! Follows the manual's procedures, read from its pages, while jobs run and wait.

mod access;
mod backups;
mod growth;
mod load;
mod manual;
mod support;
mod switches;
mod upgrades;
