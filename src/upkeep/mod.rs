//! Background work in the database. For each inbox and outbox, one replica does it.

pub mod keeper;
mod sample;

pub use sample::Sampler;

use crate::{
    backoff::Backoff,
    context::Context,
    error::Result,
    health::State,
    leases::Lease,
    metrics::InboxMetrics,
    store::{InboxId, Register},
};
use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

const SWEEP_FASTEST: Duration = Duration::from_millis(20);
const SWEEP_SLOWEST: Duration = Duration::from_millis(400);
const FOLD_EVERY: Duration = Duration::from_secs(1);
const STORE_POLICY_EVERY: Duration = Duration::from_secs(60);
/// The counts lack a batch that took seconds to commit until the next thorough fold.
const THOROUGH_FOLD_FASTEST: Duration = Duration::from_secs(3);
const THOROUGH_FOLD_SLOWEST: Duration = Duration::from_secs(20);

struct Duty {
    lease: Lease,
    /// Set while the lease is held, once this replica's policy is the stored one.
    id: Mutex<Option<InboxId>>,
    metrics: InboxMetrics,
}

/// The duties are in the order of the config's inboxes.
pub struct Upkeep {
    context: Arc<Context>,
    duties: Vec<Duty>,
}

impl Upkeep {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        let duty = |name: &str| Duty {
            lease: context.leases.want(format!("upkeep inbox {name}")),
            id: Mutex::new(None),
            metrics: context.metrics.inbox(name),
        };
        Arc::new(Self { duties: context.config.inboxes.iter().map(|inbox| duty(&inbox.name)).collect(), context })
    }

    fn held_ids(&self) -> Vec<InboxId> {
        self.duties.iter().filter(|duty| duty.lease.is_held()).filter_map(|duty| *duty.id.lock().unwrap()).collect()
    }

    fn index_of(&self, id: InboxId) -> Option<usize> {
        self.duties.iter().position(|duty| *duty.id.lock().unwrap() == Some(id))
    }

    /// The holder stores its own policy, at first and `again` now and then, so that what an older replica wrote last
    /// cannot outlive a rollout.
    async fn take_up_duties(&self, again: bool) -> Result<()> {
        for (duty, inbox) in self.duties.iter().zip(&self.context.config.inboxes) {
            let known = *duty.id.lock().unwrap();
            let id = match known {
                _ if !duty.lease.is_held() => None,
                Some(id) if !again => Some(id),
                _ => Some(self.context.store.register_inbox(inbox, Register::Policy).await?.id),
            };
            *duty.id.lock().unwrap() = id;
        }
        Ok(())
    }

    /// Counts abandoned attempts and wakes stranded keys: often while there are any, and slowly otherwise.
    pub async fn sweep(self: Arc<Self>) {
        let (interval, stored) = (&Mutex::new(SWEEP_FASTEST), &Mutex::new(Instant::now()));
        let step = || async {
            let again = stored.lock().unwrap().elapsed() > STORE_POLICY_EVERY;
            self.take_up_duties(again).await?;
            if again {
                *stored.lock().unwrap() = Instant::now();
            }
            let (ids, began) = (self.held_ids(), Instant::now());
            let swept = if ids.is_empty() { Vec::new() } else { self.context.store.sweep(&ids).await? };
            for index in swept.iter().filter(|swept| swept.wake).filter_map(|swept| self.index_of(swept.inbox)) {
                self.context.bells[&self.context.config.inboxes[index].name].notify_waiters();
            }
            let mut interval = interval.lock().unwrap();
            *interval = if swept.iter().any(|swept| swept.changed) {
                SWEEP_FASTEST
            } else {
                (*interval * 2).min(SWEEP_SLOWEST)
            };
            Ok(interval.max((began.elapsed() * 4).min(Duration::from_secs(1))))
        };
        repeat(&self.context, "sweep", step, || self.duties.iter().for_each(|duty| *duty.id.lock().unwrap() = None))
            .await;
    }

    /// Takes note of finished messages, and removes what has expired.
    pub async fn prune(self: Arc<Self>) {
        let thorough_at = &Mutex::new(Instant::now());
        let step = || async {
            let (ids, began, store) = (self.held_ids(), Instant::now(), &self.context.store);
            if ids.is_empty() {
                return Ok(FOLD_EVERY);
            }
            let thorough = began >= *thorough_at.lock().unwrap();
            let folded = store.fold(&ids, thorough).await?;
            let more = folded.iter().any(|folded| folded.more);
            if thorough && !more {
                let rest = (began.elapsed() * 50).clamp(THOROUGH_FOLD_FASTEST, THOROUGH_FOLD_SLOWEST);
                *thorough_at.lock().unwrap() = Instant::now() + rest;
            }
            for (folded, index) in folded.iter().filter_map(|folded| Some((folded, self.index_of(folded.inbox)?))) {
                let metrics = &self.duties[index].metrics;
                metrics.done.inc_by(folded.done);
                metrics.retried.inc_by(folded.retried);
                metrics.dead.inc_by(folded.dead);
            }
            // Behind or not, it leaves the database as much time as it takes.
            Ok(if store.prune(&ids).await? || more { began.elapsed().min(FOLD_EVERY) } else { FOLD_EVERY })
        };
        repeat(&self.context, "prune", step, || ()).await;
    }
}

/// Runs `step` for ever, waiting as long as it asks. It rests during an outage, which the keeper reports.
async fn repeat<F: Future<Output = Result<Duration>>>(
    context: &Context,
    name: &str,
    step: impl Fn() -> F,
    on_trouble: impl Fn(),
) {
    let (health, mut backoff) = (context.health.add("task", name), Backoff::default());
    loop {
        if !context.leases.database_is_up() {
            on_trouble();
            health.wait_for("the database");
            context.leases.next_poll().await;
            continue;
        }
        let wait = match step().await {
            Ok(wait) => {
                health.set(State::Active);
                backoff.reset();
                wait
            }
            Err(error) => {
                on_trouble();
                health.fail(&error);
                backoff.next()
            }
        };
        tokio::time::sleep(wait).await;
    }
}
