//! The pace of retries.

use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::debug;

use crate::error::Result;

/// How long a call that doesn't wait in line goes on retrying.
pub const RETRY_WINDOW: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// It adds to every outage, since a new primary is found only by trying.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Pauses that double. Jitter keeps clients that failed together from coming back together.
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub fn new() -> Self {
        Self::up_to(LONGEST_PAUSE)
    }

    pub fn up_to(longest: Duration) -> Self {
        Self { next: FIRST_PAUSE, longest: longest.min(LONGEST_PAUSE) }
    }

    pub fn next_pause(&mut self) -> Duration {
        let ceiling = self.next.min(self.longest);
        self.next = ceiling * 2;
        rand::random_range(ceiling / 2..=ceiling)
    }
}

/// A pause that ends at the same instant for every task that joins it.
#[derive(Default)]
pub struct SharedPause(Mutex<Option<watch::Receiver<()>>>);

impl SharedPause {
    /// Joins the pause under way, or else begins one of this length.
    pub async fn join(&self, length: Duration) {
        let mut pause = {
            let mut current = self.0.lock().unwrap();
            current.take_if(|pause| pause.has_changed().is_err());
            current.get_or_insert_with(|| Self::begin(length)).clone()
        };
        pause.changed().await.ok();
    }

    /// Starts the pause's timer as a new task. That runs after all the tasks that are ready now, so
    /// they can all join the pause, however many they are.
    fn begin(length: Duration) -> watch::Receiver<()> {
        let (lasts, pause) = watch::channel(());
        tokio::spawn(async move {
            sleep(length).await;
            drop(lasts);
        });
        pause
    }
}

/// Repeats `attempt` while it fails with a transient error and `window` has not passed.
pub async fn for_up_to<T, F>(window: Duration, mut attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let (started, mut backoff) = (Instant::now(), Backoff::new());
    loop {
        match attempt().await {
            Err(error) if error.is_transient() && started.elapsed() < window => {
                debug!(%error, "retrying");
                sleep(backoff.next_pause()).await;
            }
            outcome => return outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn pauses_grow_to_the_cap_and_differ() {
        let mut backoff = Backoff::up_to(Duration::from_millis(200));
        let pauses: Vec<_> = (0..30).map(|_| backoff.next_pause()).collect();
        assert!(pauses[0] <= FIRST_PAUSE);
        let capped = &pauses[5..];
        assert!(capped.iter().all(|pause| (100..=200).contains(&pause.as_millis())));
        assert!(capped.iter().collect::<HashSet<_>>().len() > 1);
    }
}
