//! From a URL to an open, logged-in connection, and the thread on which that happens.

pub mod background;
mod endpoint;
pub mod fork;
mod hooks;
mod socket;
mod tls;
mod trust;
mod url;

pub use self::endpoint::{Stream, connect, failure};
pub use self::hooks::{Credentials, Options};
pub use self::url::Settings;
