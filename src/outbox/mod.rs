//! Database to broker: when to relay one outbox. `session` does the relaying.

mod session;
mod watcher;
mod window;

pub use watcher::Watcher;

use crate::{
    backoff::Backoff,
    broker::Link,
    config::Outbox,
    context::Context,
    error::Result,
    health::{Part, State},
    metrics::OutboxMetrics,
    store::Bookmark,
};
use session::Session;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio_util::sync::CancellationToken;

/// The two stages of a relay's shutdown.
#[derive(Clone, Default)]
pub struct Shutdown {
    /// Publish what is left, and then stop.
    pub drain: CancellationToken,
    /// The time for that is up.
    pub halt: CancellationToken,
}

pub struct Relay {
    context: Arc<Context>,
    outbox: Arc<Outbox>,
    link: Link,
    watcher: Arc<Watcher>,
    shutdown: Shutdown,
    health: Arc<Part>,
    metrics: OutboxMetrics,
}

#[derive(PartialEq)]
enum Next {
    Again,
    Stop,
}

impl Relay {
    pub fn new(
        context: Arc<Context>,
        outbox: Arc<Outbox>,
        link: Link,
        watcher: Arc<Watcher>,
        shutdown: Shutdown,
    ) -> Self {
        let (health, metrics) = (context.health.add("outbox", &outbox.name), context.metrics.outbox(&outbox.name));
        Self { context, outbox, link, watcher, shutdown, health, metrics }
    }

    pub async fn run(mut self) {
        // Rows that were confirmed, but that an outage has kept from being deleted.
        let mut confirmed = Vec::new();
        let mut backoff = Backoff::default();
        while !self.shutdown.halt.is_cancelled() {
            let began = Instant::now();
            match self.take_turn(&mut confirmed).await {
                Ok(Next::Stop) => return,
                Ok(Next::Again) => {}
                Err(error) => {
                    self.health.fail(&error);
                    if began.elapsed() > Duration::from_secs(10) {
                        backoff.reset();
                    }
                    if self.shutdown.drain.is_cancelled() && !self.has_work().await {
                        return;
                    }
                    let wait = tokio::time::sleep(backoff.next());
                    let stage =
                        if self.shutdown.drain.is_cancelled() { &self.shutdown.halt } else { &self.shutdown.drain };
                    stage.run_until_cancelled(wait).await;
                }
            }
        }
    }

    fn is_paused(&self) -> bool {
        self.context.leases.is_paused("outbox", &self.outbox.name)
    }

    /// Whether there is a reason to keep trying during a drain.
    async fn has_work(&self) -> bool {
        let outbox = [(self.outbox.name.clone(), Bookmark::default())];
        !self.is_paused() && self.context.store.outboxes_due(&outbox).await.is_ok_and(|due| !due.is_empty())
    }

    /// Only a replica that can reach the broker asks for the lease.
    async fn take_turn(&mut self, confirmed: &mut Vec<(i64, String)>) -> Result<Next> {
        let (leases, draining) = (self.context.leases.clone(), self.shutdown.drain.clone());
        let connection = if self.is_paused() || !leases.database_is_up() { None } else { self.link.connection().await };
        let Some(connection) = connection else {
            match (self.is_paused(), leases.database_is_up()) {
                (true, _) => self.health.set(State::Paused),
                (_, false) => self.health.wait_for("the database"),
                (_, true) => self.health.wait_for("the broker"),
            }
            if draining.is_cancelled() && !self.has_work().await {
                return Ok(Next::Stop);
            }
            if self.is_paused() || !leases.database_is_up() {
                leases.next_poll().await;
            }
            return Ok(Next::Again);
        };
        connection.prepare_outbox(&self.outbox).await?;

        let lease = leases.want(format!("relay {}", self.outbox.name));
        while !lease.is_held() {
            if draining.is_cancelled() && lease.is_taken() {
                return Ok(Next::Stop);
            } else if !connection.is_open() || !leases.database_is_up() || self.is_paused() {
                return Ok(Next::Again);
            }
            if lease.is_taken() {
                self.health.set(State::Standby)
            } else {
                self.health.turn()
            }
            tokio::select! {
                () = leases.next_poll() => {}
                () = draining.cancelled(), if !draining.is_cancelled() => {}
            }
        }
        Session::open(self, connection, lease, confirmed).await?.run().await
    }
}
