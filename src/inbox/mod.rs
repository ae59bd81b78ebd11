//! Broker to database: when to consume one inbox's queue. `session` does the consuming.

mod session;
mod writes;

use crate::{
    backoff::Backoff,
    broker::{Connection, Link, Subscription},
    config::Inbox,
    context::Context,
    error::{Error, Result},
    health::{Part, State},
    leases::Lease,
    metrics::InboxMetrics,
    store::{Register, Registration},
};
use session::Session;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub struct Intake {
    context: Arc<Context>,
    inbox: Arc<Inbox>,
    link: Link,
    health: Arc<Part>,
    metrics: InboxMetrics,
}

impl Intake {
    pub fn new(context: Arc<Context>, inbox: Arc<Inbox>, link: Link) -> Self {
        let (health, metrics) = (context.health.add("inbox", &inbox.name), context.metrics.inbox(&inbox.name));
        Self { context, inbox, link, health, metrics }
    }

    pub async fn run(mut self) {
        let (stopping, mut backoff) = (self.context.stopping.clone(), Backoff::default());
        while !stopping.is_cancelled() {
            let began = Instant::now();
            let result = match stopping.run_until_cancelled(self.await_turn()).await {
                Some(Ok(Some(turn))) => self.consume(turn).await,
                Some(Err(error)) => Err(error),
                Some(Ok(None)) | None => continue,
            };
            if began.elapsed() > Duration::from_secs(10) {
                backoff.reset();
            }
            if let Err(error) = result {
                self.health.fail(&error);
                stopping.run_until_cancelled(tokio::time::sleep(backoff.next())).await;
            }
        }
    }

    fn is_paused(&self) -> bool {
        self.context.leases.is_paused("inbox", &self.inbox.name)
    }

    /// `None`: not yet, and it has waited a little.
    ///
    /// Registering is a write. Nothing is consumed before one has worked, because each delivery that is handed back
    /// brings a quorum queue closer to dropping it.
    async fn await_turn(&mut self) -> Result<Option<Turn>> {
        let (store, leases) = (&self.context.store, &self.context.leases);
        if self.is_paused() || !leases.database_is_up() {
            if self.is_paused() {
                self.health.set(State::Paused)
            } else {
                self.health.wait_for("the database")
            }
            leases.next_poll().await;
            return Ok(None);
        }
        let Some(connection) = self.link.connection().await else {
            self.health.wait_for("the broker");
            return Ok(None);
        };
        let registration = store.register_inbox(&self.inbox, Register::Policy).await?;
        if let Some(refusal) = registration.refusal {
            return Err(Error::NeedsOperator(refusal));
        }
        connection.prepare_queue(&self.inbox).await?;

        let lease = self.inbox.is_ordered().then(|| leases.want(format!("consume {}", self.inbox.name)));
        while connection.is_open() && leases.database_is_up() && !self.is_paused() {
            if let Some(lease) = lease.as_ref().filter(|lease| !lease.is_held()) {
                if lease.is_taken() {
                    self.health.set(State::Standby)
                } else {
                    self.health.turn()
                }
                leases.next_poll().await;
                continue;
            }
            let room = self.room(&registration).await?;
            let has_others = match lease {
                Some(_) if room > 0 => connection.has_consumers(&self.inbox.queue).await?,
                _ => Some(false),
            };
            match has_others {
                _ if room == 0 => self.health.set(State::Full),
                // The last holder may still have deliveries, which must come back before later ones are stored.
                Some(true) => self.health.wait_for("the queue's other consumer to leave, because the inbox is ordered"),
                Some(false) if lease.as_ref().is_none_or(Lease::is_held) => {
                    return Ok(Some(Turn { connection, registration, lease, room }));
                }
                _ => self.health.set(State::Standby),
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Ok(None)
    }

    /// How many more messages fit under `max_pending`.
    async fn room(&self, registration: &Registration) -> Result<u64> {
        let limit = self.inbox.max_pending;
        Ok(limit.saturating_sub(self.context.store.pending(registration.id, limit).await?))
    }

    fn prefetch(&self) -> u16 {
        self.inbox.max_pending.min(self.inbox.prefetch.into()) as u16
    }

    async fn consume(&self, turn: Turn) -> Result<()> {
        let subscription = Subscription::open(turn.connection.clone(), &self.inbox.queue, self.prefetch()).await?;
        // Nobody competes for this lease. It only tells `postbox status` who is consuming.
        let leases = &self.context.leases;
        let _present = leases.want(format!("subscribed {} {}", self.inbox.name, leases.sidecar));
        Session::new(self, turn, subscription).run().await
    }
}

/// All that consuming needs.
struct Turn {
    connection: Arc<Connection>,
    registration: Registration,
    lease: Option<Lease>,
    room: u64,
}
