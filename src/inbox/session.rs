//! One subscription's life: receive, examine, commit, ack. Deliveries go on arriving while a batch commits, and a batch
//! is whatever has arrived, so light traffic never waits for one to fill. Under a backlog the stages overlap. Batches are
//! acked in order.

use super::{Intake, Turn, writes::Writes};
use crate::{
    backoff::Backoff,
    broker::{Delivery, Subscription},
    error::{Error, Result},
    failpoint,
    health::State,
    identity,
    message::examined::{Examined, Reason},
    store::{Committed, Outcome},
    text,
};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// How long deliveries are kept from other replicas while the database refuses them. Far below the ack timeout.
const HOLD_LIMIT: Duration = Duration::from_secs(60);
/// Other replicas fill the inbox too.
const RECOUNT_EVERY: Duration = Duration::from_secs(2);
const LOG_QUARANTINE_EVERY: Duration = Duration::from_secs(10);

pub struct Session<'a> {
    intake: &'a Intake,
    turn: Turn,
    subscription: Subscription,
    /// Received and not yet acked, oldest first.
    deliveries: Vec<Delivery>,
    writes: Writes<'a>,
    /// Deliveries to store before `max_pending` may end the session. Those that the last session handed back come
    /// first, and must not be handed back again: a quorum queue counts each time, and in the end drops them.
    owed: usize,
    counted: Instant,
    logged: Option<Instant>,
}

impl<'a> Session<'a> {
    pub(super) fn new(intake: &'a Intake, turn: Turn, subscription: Subscription) -> Self {
        let (owed, writes) = (intake.prefetch().into(), Writes::new(intake, turn.registration.clone()));
        Self { intake, turn, subscription, deliveries: Vec::new(), writes, owed, counted: Instant::now(), logged: None }
    }

    pub async fn run(mut self) -> Result<()> {
        let result = self.consume().await;
        self.hand_back().await;
        while let Some((batch, Ok(committed))) = self.writes.next().await {
            self.count(&batch, &committed);
        }
        result
    }

    async fn consume(&mut self) -> Result<()> {
        let context = &self.intake.context;
        // An ordered inbox never cancels its consumer. It stores what has arrived, and closes the channel.
        let mut left_to_store = None;
        loop {
            self.intake.health.set(State::Active);
            self.check_lease()?;
            if context.stopping.is_cancelled() || self.intake.is_paused() || self.turn.room == 0 && self.owed == 0 {
                match self.turn.lease {
                    Some(_) => drop(left_to_store.get_or_insert(self.subscription.waiting())),
                    None => self.subscription.cancel(),
                }
            }
            let (is_idle, wants_more) = (self.writes.is_empty(), left_to_store != Some(0));
            if is_idle && !wants_more {
                return Ok(());
            }
            let batch = tokio::select! {
                biased;
                Some((batch, first_attempt)) = self.writes.next() => {
                    self.finish(batch, first_attempt).await?;
                    continue;
                }
                batch = self.subscription.batch(self.turn.registration.batching.messages, !is_idle), if wants_more => batch?,
                () = context.leases.next_poll() => continue,
                () = context.stopping.cancelled(), if !context.stopping.is_cancelled() => continue,
            };
            let Some(batch) = batch else { return Ok(()) };
            left_to_store = left_to_store.map(|left| left.saturating_sub(batch.len()));
            self.owed = self.owed.saturating_sub(batch.len());
            self.start(batch).await?;
        }
    }

    async fn start(&mut self, deliveries: Vec<Delivery>) -> Result<()> {
        let mut messages: Vec<_> = deliveries.iter().map(|delivery| delivery.message.clone()).collect();
        self.deliveries.extend(deliveries);
        while !messages.is_empty() {
            failpoint::reach("after_receive").await;
            self.finish_until(|writes| !writes.is_heavy()).await?;
            let max_event_bytes = self.turn.registration.max_event_bytes;
            let batch;
            (batch, messages) = identity::examine_some(&self.intake.inbox, max_event_bytes, messages).await;
            self.finish_until(|writes| writes.may_start(&batch)).await?;
            self.writes.start(batch.into());
        }
        Ok(())
    }

    async fn finish_until(&mut self, is_enough: impl Fn(&Writes) -> bool) -> Result<()> {
        while !is_enough(&self.writes)
            && let Some((batch, first_attempt)) = self.writes.next().await
        {
            self.finish(batch, first_attempt).await?;
        }
        Ok(())
    }

    async fn finish(&mut self, batch: Arc<[Examined]>, first_attempt: Result<Committed>) -> Result<()> {
        let committed = self.commit(&batch, first_attempt).await?;
        failpoint::reach("before_ack").await;
        self.count(&batch, &committed);
        self.ack(&batch, &committed).await?;
        if self.turn.room == 0 || self.counted.elapsed() > RECOUNT_EVERY {
            // A failure here is no reason to hand deliveries back. The next commit deals with an outage.
            self.turn.room = self.intake.room(&self.turn.registration).await.unwrap_or(self.turn.room);
            self.counted = Instant::now();
        }
        Ok(())
    }

    /// Tries until it works. It goes on even after the deliveries have been handed back, because only this batch's
    /// commit shows that subscribing again would not just use up their deliveries.
    async fn commit(&mut self, batch: &Arc<[Examined]>, mut attempt: Result<Committed>) -> Result<Committed> {
        let Intake { context, health, .. } = self.intake;
        let (began, mut backoff) = (Instant::now(), Backoff::default());
        loop {
            let error = match attempt {
                Ok(committed) => return Ok(committed),
                Err(error @ Error::Superseded(_)) => return Err(error),
                Err(error) => error.context("cannot store messages"),
            };
            health.fail(&error);
            if began.elapsed() > HOLD_LIMIT || self.check_lease().is_err() || !self.subscription.is_open() {
                self.hand_back().await;
            }
            if context.stopping.run_until_cancelled(tokio::time::sleep(backoff.next())).await.is_none() {
                return Err(error);
            }
            attempt = self.writes.attempt(batch.clone()).await;
        }
    }

    async fn ack(&mut self, batch: &[Examined], committed: &Committed) -> Result<()> {
        if self.deliveries.is_empty() {
            return Err(Error::Unavailable("deliveries were handed back during a database outage".into()));
        }
        let mut last = None;
        for ((delivery, examined), outcome) in self.deliveries.iter().zip(batch).zip(committed.outcomes()) {
            let is_conflict = *outcome == Outcome::Quarantined && examined.verdict.is_ok();
            if is_conflict && self.intake.inbox.dead_letter_conflicts {
                self.subscription.reject(delivery.tag).await?;
            } else {
                last = Some(delivery.tag);
            }
        }
        self.deliveries.drain(..batch.len());
        match last {
            Some(tag) => self.subscription.ack_up_to(tag).await,
            None => Ok(()),
        }
    }

    fn count(&mut self, batch: &[Examined], committed: &Committed) {
        let Intake { context, inbox, metrics, .. } = self.intake;
        let count = |wanted| committed.outcomes().iter().filter(|outcome| **outcome == wanted).count() as u64;
        let accepted = count(Outcome::Accepted);
        metrics.batch.observe(batch.len() as f64);
        metrics.accepted.inc_by(accepted);
        metrics.duplicate.inc_by(count(Outcome::Duplicate));
        self.turn.room = self.turn.room.saturating_sub(accepted);
        if accepted > 0 {
            context.bells[&inbox.name].notify_waiters();
        }
        for (examined, _) in
            batch.iter().zip(committed.outcomes()).filter(|(_, outcome)| **outcome == Outcome::Quarantined)
        {
            let reason: Reason = examined.refusal().reason;
            metrics.quarantined[reason as usize].inc();
            if self.logged.is_none_or(|at| at.elapsed() > LOG_QUARANTINE_EVERY) {
                self.logged = Some(Instant::now());
                let message_id = examined.labels.message_id.as_deref().map(text::inert);
                let (name, reason, message_id) = (&inbox.name, reason.name(), message_id.as_deref());
                tracing::warn!(
                    kind = "inbox",
                    name,
                    reason,
                    message_id,
                    "quarantined; `postbox list quarantine` shows all"
                );
            }
        }
    }

    fn check_lease(&self) -> Result<()> {
        match &self.turn.lease {
            Some(lease) if !lease.is_held() => {
                Err(Error::Superseded("the lease on this ordered inbox has ended".into()))
            }
            _ => Ok(()),
        }
    }

    async fn hand_back(&mut self) {
        self.deliveries.clear();
        self.subscription.close().await;
    }
}
