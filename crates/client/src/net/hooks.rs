//! What a URL can't say: the application's own functions, which may block.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::background;
use crate::rules::{Timeouts, Warning};

/// A function of the application's. Its error is a message for the user.
type Hook<I, O> = Arc<dyn Fn(I) -> Result<O, String> + Send + Sync>;
pub type WarningHook = Arc<dyn Fn(&Warning) + Send + Sync>;
type Address = (String, u16);

/// A login. Without a user name it is the default user's.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    /// The ACL user.
    pub username: Option<String>,
    /// Its password or token. With neither, the connection doesn't log in.
    pub password: Option<Vec<u8>>,
}

/// Settings for [`Client::open_with`](crate::Client::open_with).
///
/// A function that gives a login or an address runs on a thread of its own, so it may block.
#[derive(Clone, Default)]
#[must_use]
pub struct Options {
    pub(super) provider: Option<Arc<Provider>>,
    pub(super) sentinel_provider: Option<Arc<Provider>>,
    pub(super) address_map: Option<Arc<AddressMap>>,
    pub(super) timeouts: Timeouts,
    pub(super) on_warning: Option<WarningHook>,
}

impl Options {
    /// Asks `provider` for the login of each new connection, in place of the URL's. While it is
    /// slow or fails, its last answer is tried.
    pub fn credentials(
        self,
        provider: impl Fn() -> Result<Credentials, String> + Send + Sync + 'static,
    ) -> Self {
        Self { provider: Some(Provider::new(provider)), ..self }
    }

    /// Like [`Self::credentials`], for the Sentinels.
    pub fn sentinel_credentials(
        self,
        provider: impl Fn() -> Result<Credentials, String> + Send + Sync + 'static,
    ) -> Self {
        Self { sentinel_provider: Some(Provider::new(provider)), ..self }
    }

    /// Turns a host and port that a cluster or a Sentinel announces into those that reach it, as
    /// behind NAT. It is asked once for each address.
    pub fn map_addresses(
        self,
        map: impl Fn((String, u16)) -> Result<(String, u16), String> + Send + Sync + 'static,
    ) -> Self {
        let map = AddressMap { hook: Arc::new(map), known: Mutex::default() };
        Self { address_map: Some(Arc::new(map)), ..self }
    }

    /// Retries for this long while no server has ever answered. By default such a call fails at
    /// once, since the URL may be wrong. A try always does.
    pub fn first_contact(mut self, timeout: Duration) -> Self {
        self.timeouts.first_contact = timeout;
        self
    }

    /// How long a call that doesn't wait in line bears with a silent server, in any one step. By default that is
    /// 1 s for a try, a release or a refund, and 5 s for the rest. The URL's `socket_timeout` overrides this.
    pub fn socket_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.socket = Some(timeout.min(Duration::from_secs(u32::MAX.into())));
        self
    }

    /// Also gives `hook` every warning that `tracing` gets. It may run on the client's own thread, so it must
    /// not block.
    pub fn on_warning(self, hook: impl Fn(&Warning) + Send + Sync + 'static) -> Self {
        Self { on_warning: Some(Arc::new(hook)), ..self }
    }
}

pub struct Provider {
    hook: Hook<(), Credentials>,
    last: Mutex<Option<Credentials>>,
}

impl Provider {
    fn new(ask: impl Fn() -> Result<Credentials, String> + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { hook: Arc::new(move |()| ask()), last: Mutex::default() })
    }

    /// The answer counts as the last one even if nobody waits for it.
    pub async fn ask(self: &Arc<Self>) -> Result<Credentials, String> {
        let provider = Arc::clone(self);
        run_blocking("the credential provider", move || {
            let answer = (provider.hook)(())?;
            Ok(provider.last.lock().unwrap().insert(answer).clone())
        })
        .await
    }

    pub fn last(&self) -> Option<Credentials> {
        self.last.lock().unwrap().clone()
    }
}

pub struct AddressMap {
    hook: Hook<Address, Address>,
    known: Mutex<HashMap<Address, Address>>,
}

impl AddressMap {
    pub async fn get(&self, announced: Address) -> Result<Address, String> {
        if let Some(known) = self.known.lock().unwrap().get(&announced) {
            return Ok(known.clone());
        }
        let (hook, asked) = (Arc::clone(&self.hook), announced.clone());
        let mapped = run_blocking("the address map", move || hook(asked)).await?;
        self.known.lock().unwrap().insert(announced, mapped.clone());
        Ok(mapped)
    }
}

async fn run_blocking<T: Send + 'static>(
    what: &str,
    call: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    let runtime = background::runtime().map_err(|error| error.to_string())?;
    let outcome = runtime.spawn_blocking(call).await.unwrap_or_else(|panic| Err(panic.to_string()));
    outcome.map_err(|cause| format!("{what} failed: {cause}"))
}

impl fmt::Debug for Credentials {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Options").finish_non_exhaustive()
    }
}
