//! The Rust client as a Node.js addon. `../src/addon.ts` declares what it exports, and the TypeScript beside
//! that checks every argument's type before it gets here.

pub mod core;
mod permit;
mod pipe;
