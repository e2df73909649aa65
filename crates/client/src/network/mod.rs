//! Gets a command to the primary that serves its name.
//!
//! The redis crate's cluster and Sentinel clients don't fit: the first repeats calls by itself and
//! would connect to every node for each parked waiter, and neither says when a primary has been
//! replaced under a call that is still parked.

mod layout;
mod node;
mod settings;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::select_ok;
use rand::seq::IteratorRandom;
use redis::{Cmd, ConnectionAddr, RedisConnectionInfo, Value};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use self::layout::Layout;
pub use self::node::{Line, Node, REPLY_TIMEOUT};
pub use self::settings::Settings;
use crate::retry::{self, RETRY_WINDOW};
use crate::{Error, Result, call};

/// How often to check on a primary that may not know that it has been replaced.
const LAYOUT_CHECK: Duration = Duration::from_secs(2);
const BRIEFLY: Duration = Duration::from_millis(50);
/// Asking a few nodes at once keeps a dead one from costing time.
const INFORMANTS_ASKED: usize = 3;

pub struct Network {
    settings: Settings,
    nodes: Mutex<HashMap<String, Arc<Node>>>,
    knowledge: Mutex<Knowledge>,
    established: AtomicBool,
}

#[derive(Default)]
struct Knowledge {
    layout: Option<Arc<Layout>>,
    in_doubt: bool,
    survey: Option<Survey>,
}

/// One round of asking for the layout, which any number of callers share.
#[derive(Clone)]
struct Survey {
    began: Instant,
    report: watch::Receiver<Option<Result<Arc<Layout>>>>,
}

impl Survey {
    async fn outcome(mut self) -> Result<Arc<Layout>> {
        let outcome = self.report.wait_for(Option::is_some).await.expect("the survey panicked");
        outcome.clone().expect("it was waited for")
    }
}

impl Network {
    pub fn new(settings: Settings) -> Arc<Self> {
        let (nodes, knowledge, established) = Default::default();
        Arc::new(Self { settings, nodes, knowledge, established })
    }

    /// Whether the URL has ever led to a working set-up. Until then a failure is most likely a
    /// mistake, and is reported at once.
    pub fn is_established(&self) -> bool {
        self.established.load(Ordering::Relaxed)
    }

    pub fn establish(&self) {
        self.established.store(true, Ordering::Relaxed);
    }

    /// Runs a command once.
    pub async fn call(
        self: &Arc<Self>,
        name: &[u8],
        command: &Cmd,
        patience: Duration,
    ) -> Result<Value> {
        let outcome = self.primary_of(name).await?.call(command, patience).await;
        outcome.inspect_err(|error| self.note_failure(error))
    }

    /// Runs a command that is safe to repeat, through transient errors.
    pub async fn call_with_retries(self: &Arc<Self>, name: &[u8], command: &Cmd) -> Result<Value> {
        self.retrying(|| self.call(name, command, REPLY_TIMEOUT)).await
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
        self.knowledge.lock().unwrap().in_doubt |= error.is_transient();
    }

    pub async fn primary_of(self: &Arc<Self>, name: &[u8]) -> Result<Arc<Node>> {
        let layout = self.layout().await?;
        let address = layout.primary_of(name).ok_or_else(|| Error::Server {
            code: "CLUSTERDOWN".into(),
            message: "no node serves this name's slot".into(),
        });
        Ok(self.node(address.inspect_err(|error| self.note_failure(error))?, None))
    }

    pub async fn primaries(self: &Arc<Self>) -> Result<Vec<Arc<Node>>> {
        let layout = self.survey(Duration::ZERO).outcome().await?;
        Ok(distinct(layout.primaries()).map(|address| self.node(address, None)).collect())
    }

    /// Returns once another server is the primary for `name`. A primary that is frozen or cut off
    /// can't say so itself.
    pub async fn replaced(self: &Arc<Self>, name: &[u8], node: &Node) {
        loop {
            sleep(LAYOUT_CHECK).await;
            let Ok(layout) = self.survey(LAYOUT_CHECK).outcome().await else { continue };
            if layout.primary_of(name).is_some_and(|primary| primary != node.address()) {
                return;
            }
        }
    }

    /// Waits only briefly for a survey if there is a layout to try: the primary may be well while
    /// the Sentinels are not. A later retry has the survey's result.
    async fn layout(self: &Arc<Self>) -> Result<Arc<Layout>> {
        let (known, in_doubt) = {
            let knowledge = self.knowledge.lock().unwrap();
            (knowledge.layout.clone(), knowledge.in_doubt)
        };
        let Some(known) = known else { return self.survey(Duration::ZERO).outcome().await };
        let max_age = match *known {
            _ if in_doubt => BRIEFLY,
            // After SENTINEL FAILOVER the old primary goes on serving for many seconds.
            Layout::Sentinel { .. } => LAYOUT_CHECK,
            _ => return Ok(known),
        };
        let survey = self.survey(max_age);
        let fresh = timeout_at(survey.began + BRIEFLY, survey.outcome()).await;
        Ok(fresh.ok().and_then(Result::ok).unwrap_or(known))
    }

    /// A survey that is under way or at most `max_age` old.
    fn survey(self: &Arc<Self>, max_age: Duration) -> Survey {
        let mut knowledge = self.knowledge.lock().unwrap();
        let is_fixed = matches!(knowledge.layout.as_deref(), Some(Layout::Standalone { .. }));
        if let Some(survey) = &knowledge.survey
            && (is_fixed || survey.report.borrow().is_none() || survey.began.elapsed() < max_age)
        {
            return survey.clone();
        }
        let report = watch::Sender::new(None);
        let survey = Survey { began: Instant::now(), report: report.subscribe() };
        knowledge.survey = Some(survey.clone());
        let (network, known) = (Arc::clone(self), knowledge.layout.clone());
        call::spawn(async move {
            let outcome = network.ask_around(known.as_deref()).await.map(Arc::new);
            if let Ok(layout) = &outcome {
                network.learn(layout);
            }
            report.send_replace(Some(outcome));
        });
        survey
    }

    async fn ask_around(&self, known: Option<&Layout>) -> Result<Layout> {
        let informants = match known.map(Layout::informants).filter(|nodes| !nodes.is_empty()) {
            Some(nodes) => distinct(nodes.into_iter().chain(&self.settings.seeds))
                .choose_multiple(&mut rand::rng(), INFORMANTS_ASKED),
            None => self.settings.seeds.iter().collect(),
        };
        let login = self.settings.sentinel.as_ref().map(|sentinel| &sentinel.login);
        let ask = |address| {
            let node = self.node(address, login);
            Box::pin(async move { Layout::ask(&node, &self.settings).await })
        };
        Ok(select_ok(informants.into_iter().map(ask)).await?.0)
    }

    fn learn(&self, layout: &Arc<Layout>) {
        if !matches!(**layout, Layout::Standalone { is_replica: true, .. }) {
            self.establish();
        }
        let mut knowledge = self.knowledge.lock().unwrap();
        (knowledge.layout, knowledge.in_doubt) = (Some(Arc::clone(layout)), false);
    }

    fn node(&self, address: &ConnectionAddr, login: Option<&RedisConnectionInfo>) -> Arc<Node> {
        let mut nodes = self.nodes.lock().unwrap();
        Arc::clone(nodes.entry(address.to_string()).or_insert_with(|| {
            let template = &self.settings.template;
            let login = login.unwrap_or(template.redis_settings()).clone();
            Arc::new(Node::new(
                template.clone().set_addr(address.clone()).set_redis_settings(login),
            ))
        }))
    }
}

fn distinct<'a>(
    addresses: impl IntoIterator<Item = &'a ConnectionAddr>,
) -> impl Iterator<Item = &'a ConnectionAddr> {
    let by_text = addresses.into_iter().map(|address| (address.to_string(), address));
    by_text.collect::<BTreeMap<_, _>>().into_values()
}
