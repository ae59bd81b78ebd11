//! Reads backlogs for the metrics, so that a scrape never has to.

use super::{Upkeep, repeat};
use crate::{
    error::Result,
    leases::Lease,
    store::records::{Side, Status},
};
use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

const SAMPLE_EVERY: Duration = Duration::from_secs(5);
/// A sample of millions of rows is taken less often, so that it stays this small a part of the time.
const REST_PER_WORK: u32 = 50;

pub struct Sampler {
    upkeep: Arc<Upkeep>,
    /// Apart from the relay's lease, which nobody holds when the broker is down and the backlog matters most.
    outboxes: Vec<(String, Lease)>,
    unserved: Lease,
    /// What the last sample covered, how long it took, and when the next is due.
    last: Mutex<(Scope, Duration, Instant)>,
}

#[derive(Default, Clone, PartialEq)]
struct Scope {
    inboxes: Vec<String>,
    outboxes: Vec<String>,
    unserved: bool,
}

impl Sampler {
    pub fn new(upkeep: Arc<Upkeep>) -> Self {
        let (leases, outboxes) = (&upkeep.context.leases, &upkeep.context.config.outboxes);
        Self {
            outboxes: outboxes
                .iter()
                .map(|o| (o.name.clone(), leases.want(format!("upkeep outbox {}", o.name))))
                .collect(),
            unserved: leases.want("upkeep unserved".into()),
            last: Mutex::new((Scope::default(), Duration::ZERO, Instant::now())),
            upkeep,
        }
    }

    pub async fn run(self) {
        let context = &self.upkeep.context;
        let forget = || {
            context.metrics.set_backlogs(&[], None);
            self.last.lock().unwrap().0 = Scope::default();
        };
        repeat(context, "sample", || self.step(), forget).await;
    }

    async fn step(&self) -> Result<Duration> {
        let context = &self.upkeep.context;
        let inboxes = self.upkeep.duties.iter().zip(&context.config.inboxes);
        let scope = Scope {
            inboxes: inboxes.filter(|(duty, _)| duty.lease.is_held()).map(|(_, inbox)| inbox.name.clone()).collect(),
            outboxes: self.outboxes.iter().filter(|(_, lease)| lease.is_held()).map(|(name, _)| name.clone()).collect(),
            unserved: self.unserved.is_held(),
        };
        let (began, (last, last_took, due)) = (Instant::now(), self.last.lock().unwrap().clone());
        if scope != last || began >= due && scope != Scope::default() {
            let sample = context.store.sample(&scope.inboxes, &scope.outboxes, scope.unserved).await?;
            let is_ours = |status: &Status| status.side == Side::Inbox || scope.outboxes.contains(&status.name);
            let (ours, unserved): (Vec<_>, Vec<_>) = sample.into_iter().partition(is_ours);
            context
                .metrics
                .set_backlogs(&ours, scope.unserved.then(|| unserved.iter().map(|s| s.pending + s.dead).sum()));
            // One slow sample may only mean a busy machine.
            let took = began.elapsed();
            let rest = (took.min(last_took) * REST_PER_WORK).clamp(SAMPLE_EVERY, Duration::from_secs(60));
            *self.last.lock().unwrap() = (scope, took, Instant::now() + rest);
        }
        Ok(Duration::from_secs(1))
    }
}
