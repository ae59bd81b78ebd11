//! Polls for all idle outboxes with one query. The application's commit does nothing to announce a row.

use crate::{context::Context, health::State, store::Bookmark};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

pub const FASTEST: Duration = Duration::from_millis(4);
const SLOWEST: Duration = Duration::from_millis(200);

struct Idle {
    bookmark: Bookmark,
    since: Instant,
    wake: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct Watcher {
    idle: Mutex<HashMap<String, Idle>>,
    joined: Notify,
}

/// A row waits for an eighth of the quiet spell before it, within these bounds.
pub fn poll_interval(quiet_since: Instant) -> Duration {
    (quiet_since.elapsed() / 8).clamp(FASTEST, SLOWEST)
}

impl Watcher {
    /// Resolves when the outbox has something to publish, or when the poll has failed.
    pub fn watch(&self, name: &str, bookmark: Bookmark, since: Instant) -> oneshot::Receiver<()> {
        let (wake, woken) = oneshot::channel();
        self.idle.lock().unwrap().insert(name.into(), Idle { bookmark, since, wake });
        self.joined.notify_one();
        woken
    }

    pub async fn run(self: Arc<Self>, context: Arc<Context>) {
        let (health, mut polled) = (context.health.add("task", "outbox poll"), Instant::now());
        loop {
            health.set(State::Active);
            let newest = self.idle.lock().unwrap().values().map(|idle| idle.since).max();
            let next = newest
                .map_or(Instant::now() + Duration::from_secs(1), |since| polled.max(since) + poll_interval(since));
            if Instant::now() < next && tokio::time::timeout_at(next, self.joined.notified()).await.is_ok() {
                continue;
            }
            let watched: Vec<_> = {
                let mut idle = self.idle.lock().unwrap();
                idle.retain(|_, idle| !idle.wake.is_closed());
                idle.iter().map(|(name, idle)| (name.clone(), idle.bookmark)).collect()
            };
            if !watched.is_empty() {
                // After an error each relay tries for itself, and reports what it finds.
                let due = context.store.outboxes_due(&watched).await;
                for name in due.unwrap_or_else(|_| watched.into_iter().map(|(name, _)| name).collect()) {
                    let _ = self.idle.lock().unwrap().remove(&name).map(|idle| idle.wake.send(()));
                }
            }
            polled = Instant::now();
        }
    }
}
