use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use tokio::sync::watch;

use crate::call::Call;
use crate::error::Result;
use crate::inspection::Server;
use crate::listing;
use crate::mutex::Mutex;
use crate::network::{Network, Options, Settings};
use crate::rate::RateLimiter;
use crate::semaphore::Semaphore;
use crate::status::Status;
use crate::target::Target;

/// The way to one server, Sentinel service or cluster. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    network: Arc<Network>,
    /// Each acquisition holds a receiver until it has nothing left on the server.
    activity: watch::Sender<()>,
}

impl Client {
    /// Reads a URL. Nothing connects until the first call.
    ///
    /// | Set-up | URL |
    /// |---|---|
    /// | Standalone | `redis://user:password@host:6379/0`, `unix:///run/redis.sock` |
    /// | Cluster | `redis://node1:6379?node=node2:6379` |
    /// | Sentinel | `redis://sentinel1:26379?sentinel=SERVICE&node=sentinel2:26379` |
    /// | TLS | `rediss://host:6379?ssl_ca_certs=ca.pem&ssl_certfile=me.pem&ssl_keyfile=me.key` |
    ///
    /// Sentinels that need a login take `sentinel_username` and `sentinel_password`.
    pub fn open(url: &str) -> Result<Self> {
        Self::open_with(url, Options::default())
    }

    /// Like [`Self::open`], with what a URL can't say.
    pub fn open_with(url: &str, options: Options) -> Result<Self> {
        let network = Network::new(Settings::parse(url, options)?);
        Ok(Self { network, activity: watch::Sender::new(()) })
    }

    /// The semaphore with this name. In a cluster the name needs a hash tag, as in `{payments}`.
    pub fn semaphore(&self, name: impl AsRef<[u8]>) -> Semaphore {
        let target = Target { network: Arc::clone(&self.network), name: name.as_ref().into() };
        Semaphore::new(target, self.activity.clone())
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

    /// The semaphores whose names match a `SCAN` pattern, on every primary, sorted by name.
    ///
    /// It walks the whole keyspace, and leaves out what the user may not read.
    pub fn list(&self, pattern: impl AsRef<[u8]>) -> Call<Result<Vec<(BString, Status)>>> {
        Call::in_background(listing::list(Arc::clone(&self.network), pattern.as_ref().into()))
    }

    /// The servers that names are sent to: the URL's own, a Sentinel service's primary, or a
    /// cluster's primaries.
    pub fn primaries(&self) -> Call<Result<Vec<Server>>> {
        let network = Arc::clone(&self.network);
        Call::in_background(async move {
            Ok(network.retrying(|| network.primaries()).await?.into_iter().map(Server).collect())
        })
    }

    /// Every primary and replica that can be found, whether or not it answers. It asks `INFO`,
    /// `SENTINEL REPLICAS` or `CLUSTER SHARDS`.
    pub fn servers(&self) -> Call<Result<Vec<Server>>> {
        let network = Arc::clone(&self.network);
        Call::in_background(async move {
            Ok(network.members().await?.into_iter().map(Server).collect())
        })
    }

    /// Returns once this client holds no permit and waits for none.
    ///
    /// A dropped permit and a cancelled acquire are released in the background. Wait for this
    /// before the process exits, or they may stay on the server until their TTL.
    pub fn idle(&self) -> Call<()> {
        let activity = self.activity.clone();
        Call::new(async move { activity.closed().await })
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Client").finish_non_exhaustive()
    }
}
