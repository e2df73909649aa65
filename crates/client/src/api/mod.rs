//! What applications call. It only describes what they want to the rules, and hands the answers back.

mod call;
mod client;
mod group;
mod handle;
mod inspection;
mod listing;
mod mutex;
mod permit;
mod rate;
mod request;
mod semaphore;
mod share;

pub use self::call::Call;
pub use self::client::{Client, SentinelReport, release_all_before_exit};
pub use self::group::Group;
pub use self::inspection::{Permission, Queue, Server};
pub use self::listing::PROBE_PREFIX;
pub use self::mutex::Mutex;
pub use self::permit::Permit;
pub use self::rate::RateLimiter;
pub use self::request::Request;
pub use self::semaphore::Semaphore;
pub use self::share::Share;
