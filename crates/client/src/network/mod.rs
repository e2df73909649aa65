//! Gets a command to the primary that serves its name.
//!
//! The redis crate's cluster and Sentinel clients don't fit: the first repeats calls by itself,
//! neither can keep an inbox on each node, and neither says when a primary has been replaced under
//! a wait.

mod confirmations;
mod connection;
mod endpoint;
mod inbox;
mod layout;
mod link;
mod mailboxes;
mod members;
mod node;
mod options;
mod sentinel;
mod settings;
mod socket;
mod tls;
mod trust;

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::select_ok;
use rand::seq::IteratorRandom;
use redis::ConnectionAddr;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout_at};

pub use self::connection::REPLY_TIMEOUT;
pub use self::inbox::{Acquire, Subscription};
use self::layout::Layout;
pub use self::mailboxes::LeaseKey;
pub use self::node::Node;
use self::node::Nodes;
pub use self::options::{Credentials, Options};
pub use self::settings::Settings;
use crate::error::{Error, Result};
use crate::retry::{self, RETRY_WINDOW, SharedPause};

/// How often to check on a primary that may not know that it has been replaced.
const LAYOUT_CHECK: Duration = Duration::from_secs(2);
const LOOKUP_WAIT: Duration = Duration::from_millis(50);
/// Asking a few nodes at once keeps a dead one from costing time.
const NODES_ASKED: usize = 3;

pub struct Network {
    nodes: Nodes,
    cache: Mutex<LayoutCache>,
    established: AtomicBool,
    /// The pause before a failed wait is retried. It is shared so that waits which fail together
    /// come back together, and none gets ahead by luck.
    pub rejoining: SharedPause,
}

#[derive(Default)]
struct LayoutCache {
    layout: Option<Arc<Layout>>,
    may_be_stale: bool,
    lookup: Option<Lookup>,
}

impl LayoutCache {
    fn is_fixed(&self) -> bool {
        matches!(self.layout.as_deref(), Some(Layout::Standalone { .. }))
    }
}

/// One round of asking for the layout, which any number of callers share.
#[derive(Clone)]
struct Lookup {
    began: Instant,
    report: watch::Receiver<Option<Result<Arc<Layout>>>>,
}

impl Lookup {
    async fn outcome(mut self) -> Result<Arc<Layout>> {
        let outcome = self.report.wait_for(Option::is_some).await.expect("the lookup panicked");
        outcome.clone().expect("it was waited for")
    }
}

impl Network {
    pub fn new(settings: Settings) -> Arc<Self> {
        let (cache, established, rejoining) = Default::default();
        Arc::new(Self { nodes: Nodes::new(settings), cache, established, rejoining })
    }

    /// Whether the URL has ever led to a working set-up. Until then a failure is most likely a
    /// mistake, and is reported at once.
    pub fn is_established(&self) -> bool {
        self.established.load(Ordering::Relaxed)
    }

    pub fn establish(&self) {
        self.established.store(true, Ordering::Relaxed);
    }

    pub async fn retrying<T, F>(self: &Arc<Self>, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        if !self.is_established() {
            self.layout().await?;
        }
        let window = if self.is_established() { RETRY_WINDOW } else { Duration::ZERO };
        retry::for_up_to(window, || {
            let attempt = attempt();
            async { attempt.await.inspect_err(|error| self.note_failure(error)) }
        })
        .await
    }

    pub fn note_failure(&self, error: &Error) {
        self.cache.lock().unwrap().may_be_stale |= error.is_transient();
    }

    pub async fn primary_of(self: &Arc<Self>, name: &[u8]) -> Result<Arc<Node>> {
        let layout = self.layout().await?;
        let address = layout.primary_of(name).ok_or_else(|| Error::Server {
            code: "CLUSTERDOWN".into(),
            message: "no node serves this name's slot".into(),
        });
        Ok(self.nodes.at(address.inspect_err(|error| self.note_failure(error))?))
    }

    pub async fn primaries(self: &Arc<Self>) -> Result<Vec<Arc<Node>>> {
        let layout = self.lookup(Duration::ZERO).outcome().await?;
        Ok(distinct(layout.primaries()).map(|address| self.nodes.at(address)).collect())
    }

    pub async fn members(self: &Arc<Self>) -> Result<Vec<Arc<Node>>> {
        let layout = self.lookup(Duration::ZERO).outcome().await?;
        let members = members::find(&self.nodes, &layout).await?;
        Ok(distinct(&members).map(|address| self.nodes.at(address)).collect())
    }

    /// Returns once another server is the primary for `name`. A primary that is frozen or cut off
    /// can't say so itself.
    pub async fn replaced(self: &Arc<Self>, name: &[u8], node: &Node) {
        let mut checked = Instant::now();
        while !self.cache.lock().unwrap().is_fixed() {
            sleep_until(checked + LAYOUT_CHECK).await;
            // Each wait takes its next check from the shared lookup's start, so all of them leave
            // an old primary together.
            let lookup = self.lookup(LAYOUT_CHECK);
            checked = lookup.began;
            let Ok(layout) = lookup.outcome().await else { continue };
            if layout.primary_of(name).is_some_and(|primary| primary != node.address()) {
                return;
            }
        }
        pending().await
    }

    /// Returns the layout. If an older one is known, it waits only briefly for a lookup, because
    /// the primary may be healthy while the Sentinels are not. A later retry gets the lookup's
    /// result.
    async fn layout(self: &Arc<Self>) -> Result<Arc<Layout>> {
        let (known, may_be_stale) = {
            let cache = self.cache.lock().unwrap();
            (cache.layout.clone(), cache.may_be_stale)
        };
        let Some(known) = known else { return self.lookup(Duration::ZERO).outcome().await };
        let max_age = match *known {
            _ if may_be_stale => LOOKUP_WAIT,
            // After SENTINEL FAILOVER the old primary goes on serving for many seconds.
            Layout::Sentinel { .. } => LAYOUT_CHECK,
            _ => return Ok(known),
        };
        let lookup = self.lookup(max_age);
        let fresh = timeout_at(lookup.began + LOOKUP_WAIT, lookup.outcome()).await;
        Ok(fresh.ok().and_then(Result::ok).unwrap_or(known))
    }

    /// A lookup that is under way or at most `max_age` old.
    fn lookup(self: &Arc<Self>, max_age: Duration) -> Lookup {
        let mut cache = self.cache.lock().unwrap();
        let is_fixed = cache.is_fixed();
        if let Some(lookup) = &cache.lookup
            && (is_fixed || lookup.report.borrow().is_none() || lookup.began.elapsed() < max_age)
        {
            return lookup.clone();
        }
        let report = watch::Sender::new(None);
        let lookup = Lookup { began: Instant::now(), report: report.subscribe() };
        cache.lookup = Some(lookup.clone());
        let (network, known) = (Arc::clone(self), cache.layout.clone());
        tokio::spawn(async move {
            let first_contact = network.nodes.settings.first_contact;
            let window = if known.is_none() { first_contact } else { Duration::ZERO };
            let ask = || network.ask_for_layout(known.as_deref());
            let outcome = retry::for_up_to(window, ask).await.map(Arc::new);
            match &outcome {
                Ok(layout) => network.learn(layout),
                // A server that is full or busy has still shown that the URL is right.
                Err(error @ Error::Server { .. }) if error.is_transient() => network.establish(),
                Err(_) => {}
            }
            report.send_replace(Some(outcome));
        });
        lookup
    }

    async fn ask_for_layout(&self, known: Option<&Layout>) -> Result<Layout> {
        let settings = &self.nodes.settings;
        if let Some(sentinel) = &settings.sentinel {
            let known = known.and_then(|layout| layout.primaries().pop());
            let primary = sentinel::find_primary(&self.nodes, sentinel, known).await?;
            return Ok(Layout::Sentinel { primary });
        }
        let asked: Vec<_> = match known.map(Layout::members).filter(|nodes| !nodes.is_empty()) {
            Some(nodes) => {
                let members = distinct(nodes).choose_multiple(&mut rand::rng(), NODES_ASKED);
                // Every member may have moved, while a seed's name leads to where one is now.
                let seed = settings.seeds.iter().choose(&mut rand::rng());
                distinct(members.into_iter().chain(seed)).collect()
            }
            None => settings.seeds.iter().collect(),
        };
        let ask = |address| {
            let node = self.nodes.at(address);
            Box::pin(async move { Layout::ask(&node, settings).await })
        };
        Ok(select_ok(asked.into_iter().map(ask)).await?.0)
    }

    fn learn(&self, layout: &Arc<Layout>) {
        if !matches!(**layout, Layout::Standalone { is_replica: true, .. }) {
            self.establish();
        }
        let mut cache = self.cache.lock().unwrap();
        (cache.layout, cache.may_be_stale) = (Some(Arc::clone(layout)), false);
    }
}

fn distinct<'a>(
    addresses: impl IntoIterator<Item = &'a ConnectionAddr>,
) -> impl Iterator<Item = &'a ConnectionAddr> {
    let by_text = addresses.into_iter().map(|address| (address.to_string(), address));
    by_text.collect::<BTreeMap<_, _>>().into_values()
}
