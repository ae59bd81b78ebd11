//! The batches that are on their way into the database. Each has a task, so that it goes on while the next is examined.

use super::Intake;
use crate::{
    error::Result,
    message::examined::Examined,
    store::{Batch, Committed, Origin, Registration},
};
use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

/// With more than this under way, the next batch is not even decompressed yet.
const MAX_BYTES: usize = 4 << 20;

pub struct Writes<'a> {
    intake: &'a Intake,
    registration: Registration,
    /// Oldest first.
    under_way: VecDeque<Write>,
}

struct Write {
    messages: Arc<[Examined]>,
    bytes: usize,
    task: AbortOnDropHandle<Result<Committed>>,
}

impl<'a> Writes<'a> {
    pub(super) fn new(intake: &'a Intake, registration: Registration) -> Self {
        Self { intake, registration, under_way: VecDeque::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.under_way.is_empty()
    }

    pub fn is_heavy(&self) -> bool {
        self.under_way.iter().map(|write| write.bytes).sum::<usize>() > MAX_BYTES
    }

    /// A batch may commit before an earlier one only where that changes nothing: the inbox has no order, and they share
    /// no identity, whose first delivery has to be the original.
    pub fn may_start(&self, messages: &[Examined]) -> bool {
        let at_once = if self.intake.inbox.is_ordered() { 1 } else { self.registration.batching.at_once };
        let is_apart = || {
            let identities: HashSet<_> = messages.iter().map(|examined| examined.labels.identity()).collect();
            let mut earlier = self.under_way.iter().flat_map(|write| &*write.messages);
            !earlier.any(|examined| identities.contains(&examined.labels.identity()))
        };
        self.is_empty() || self.under_way.len() < at_once && is_apart()
    }

    pub fn start(&mut self, messages: Arc<[Examined]>) {
        let task = AbortOnDropHandle::new(tokio::spawn(self.attempt(messages.clone())));
        self.under_way.push_back(Write { bytes: messages.iter().map(Examined::size).sum(), messages, task });
    }

    /// The oldest batch, and how its first attempt has ended. Safe to abandon.
    pub async fn next(&mut self) -> Option<(Arc<[Examined]>, Result<Committed>)> {
        let result = (&mut self.under_way.front_mut()?.task).await;
        let result = result.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
        Some((self.under_way.pop_front()?.messages, result))
    }

    pub fn attempt(&self, messages: Arc<[Examined]>) -> impl Future<Output = Result<Committed>> + use<> {
        let Intake { context, inbox, metrics, .. } = self.intake;
        let (context, inbox, seconds) = (context.clone(), inbox.clone(), metrics.commit.clone());
        let registration = self.registration.clone();
        async move {
            let (began, origin) = (Instant::now(), Origin::Broker { sidecar: &context.leases.sidecar });
            let batch = Batch { inbox: &inbox, registration: &registration, messages: &messages, origin };
            context.store.accept(batch).await.inspect(|_| seconds.observe(began.elapsed().as_secs_f64()))
        }
    }
}
