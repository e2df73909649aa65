//! The Rust client as a Node.js addon. `../src/addon.ts` declares what it exports, and the
//! TypeScript beside that checks every argument before it gets here.

pub mod client;
pub mod failure;
pub mod permit;
pub mod request;
pub mod status;
pub mod task;
