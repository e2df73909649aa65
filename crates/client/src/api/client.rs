use std::future::poll_fn;
use std::sync::{Arc, Mutex as Lock, Weak};
use std::time::Duration;

use bstr::BString;
use futures_util::future::join_all;

use super::call::Call;
use super::handle::Handle;
use super::inspection::Server;
use super::listing;
use super::mutex::Mutex;
use super::rate::RateLimiter;
use super::request::Request;
use super::semaphore::Semaphore;
use crate::discovery::{self, members};
use crate::driver::Driver;
use crate::error::Result;
use crate::layout::Peer;
use crate::layout::{Address, distinct};
use crate::net::{Options, Settings, fork};
use crate::options::{AcquireOptions, Part};
use crate::resp::command;
use crate::rules::Rules;
use crate::status::Status;

/// The way to one server, Sentinel service or cluster. Clones share their connections.
#[derive(Clone, Debug)]
pub struct Client(Handle);

/// What a Sentinel knows of a service, by the names of its fields.
pub type SentinelReport = std::collections::BTreeMap<String, String>;

impl Client {
    /// Reads a URL. Nothing connects until the first call.
    ///
    /// | Set-up | URL |
    /// |---|---|
    /// | Standalone | `redis://user:password@host:6379/0`, `unix:///run/redis.sock` |
    /// | Cluster | `redis://node1:6379?node=node2:6379` |
    /// | Sentinel | `redis://sentinel1:26379?sentinel=SERVICE&node=sentinel2:26379` |
    /// | TLS | `rediss://host:6379?ssl_ca_certs=ca.pem&ssl_certfile=me.pem&ssl_keyfile=me.key` |
    /// | No server, for tests | `memory://`, or `memory://NAME` for one apart from the others |
    ///
    /// Sentinels that need a login take `sentinel_username` and `sentinel_password`.
    pub fn open(url: &str) -> Result<Self> {
        Self::open_with(url, Options::default())
    }

    /// Like [`Self::open`], with what a URL can't say.
    pub fn open_with(url: &str, options: Options) -> Result<Self> {
        let driver = Driver::new(Settings::parse(url, options)?, discovery::look_up);
        with_drivers(|drivers| {
            // Pruning only when the list is full keeps it cheap.
            if drivers.len() == drivers.capacity() {
                drivers
                    .retain(|driver| driver.get().is_some_and(|driver| driver.strong_count() > 0));
            }
            drivers.push(fork::ProcessLocal::new(Arc::downgrade(&driver)));
        });
        Ok(Self(Handle::new(driver)))
    }

    /// The semaphore with this name. In a cluster the name needs a hash tag, as in `{payments}`.
    pub fn semaphore(&self, name: impl AsRef<[u8]>) -> Semaphore {
        Semaphore::new(self.0.clone(), Part { name: name.as_ref().into(), ..Part::default() })
    }

    /// The semaphore with this name, for one holder at a time.
    pub fn mutex(&self, name: impl AsRef<[u8]>) -> Mutex {
        Mutex::new(self.semaphore(name))
    }

    /// The semaphore with this name, for calls that cost at most `limit` in any `window`.
    pub fn rate_limiter(
        &self,
        name: impl AsRef<[u8]>,
        limit: u64,
        window: Duration,
    ) -> RateLimiter {
        RateLimiter::new(self.semaphore(name), limit, window)
    }

    /// Starts an acquire from options that are plain data, as when another language has given them.
    pub fn request(&self, options: impl Into<Arc<AcquireOptions>>) -> Request {
        Request::new(self.0.clone(), options.into())
    }

    /// The semaphores whose names match a `SCAN` pattern, on every primary, sorted by name.
    ///
    /// It walks the whole keyspace, and leaves out what the user may not read.
    pub fn list(&self, pattern: impl AsRef<[u8]>) -> Call<Result<Vec<(BString, Status)>>> {
        Call::new(listing::list(self.0.clone(), pattern.as_ref().into()))
    }

    /// The servers that names are sent to: the URL's own, a Sentinel service's primary, or a
    /// cluster's primaries.
    pub fn primaries(&self) -> Call<Result<Vec<Server>>> {
        let client = self.clone();
        Call::new(
            async move { Ok(client.servers_at(client.0.driver().layout().await?.primaries())) },
        )
    }

    /// Every primary and replica that can be found, whether or not it answers. It asks `INFO`,
    /// `SENTINEL REPLICAS` or `CLUSTER SHARDS`.
    pub fn servers(&self) -> Call<Result<Vec<Server>>> {
        let client = self.clone();
        Call::new(async move {
            let driver = client.0.driver();
            Ok(client.servers_at(distinct(&members::find(driver, &*driver.layout().await?).await?)))
        })
    }

    /// A server that another client has found, on this client's connections.
    pub fn server(&self, found: &Server) -> Server {
        Server::new(self.0.clone(), found.address.clone())
    }

    /// The addresses of the URL's Sentinels, each with its reply to `SENTINEL MASTER`.
    pub fn sentinels(&self) -> Vec<(String, Call<Result<SentinelReport>>)> {
        let settings = &self.0.driver().settings;
        let Some(service) = &settings.service else { return Vec::new() };
        let ask = |seed| {
            let (client, peer) = (self.clone(), Peer::sentinel(seed));
            let command = command!["SENTINEL", "MASTER", service.as_str()];
            Call::new(async move { discovery::ask(client.0.driver(), peer, command).await })
        };
        settings.seeds.iter().map(|seed| (seed.to_string(), ask(seed))).collect()
    }

    fn servers_at(&self, addresses: Vec<&Address>) -> Vec<Server> {
        addresses.into_iter().map(|address| Server::new(self.0.clone(), address.clone())).collect()
    }

    /// Returns once this client holds no permit and waits for none.
    ///
    /// A dropped permit and a cancelled acquire are released in the background. Wait for this
    /// before the process exits, or they may stay on the server until their TTL.
    pub fn idle(&self) -> Call<()> {
        Call::new(idle(Arc::clone(self.0.driver())))
    }
}

async fn idle(driver: Arc<Driver>) {
    poll_fn(|context| driver.poll_idle(context.waker())).await;
}

/// Cancels every wait and releases every lease of all this process's clients, but for persistent leases, and
/// returns once the servers have answered. It is for a process that is about to exit, when no holder can still
/// be at work.
pub fn release_all_before_exit() -> Call<()> {
    let drivers: Vec<_> =
        with_drivers(|all| all.iter().filter_map(|driver| driver.get()?.upgrade()).collect());
    drivers.iter().for_each(|driver| driver.tell(Rules::release_all));
    Call::new(async { drop(join_all(drivers.into_iter().map(idle)).await) })
}

fn with_drivers<T>(work: impl FnOnce(&mut Vec<fork::ProcessLocal<Weak<Driver>>>) -> T) -> T {
    static DRIVERS: Lock<Vec<fork::ProcessLocal<Weak<Driver>>>> = Lock::new(Vec::new());
    // No fork happens while this guard lives, so a child never finds the list locked.
    let _no_fork = fork::process_state();
    work(&mut DRIVERS.lock().unwrap())
}
