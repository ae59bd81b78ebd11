//! RabbitMQ. Nothing outside this module knows lapin.

mod budget;
mod connection;
mod consume;
mod declare;
mod publish;
mod tap;
mod transport;

pub use connection::{Connection, blocked};
pub use consume::Subscription;
pub use declare::QueueFacts;
pub use publish::{Answer, Flight, Publisher};
pub use tap::Delivery;

use crate::{
    backoff::Backoff,
    config::Endpoint,
    health::{Part, State},
};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// A connection that is opened again whenever it ends. Consuming and publishing each have their own, because a broker
/// under an alarm stops reading from one that publishes, acks included.
#[derive(Clone)]
pub struct Link(watch::Receiver<Option<Arc<Connection>>>);

impl Link {
    /// The future keeps the link up until `stop`.
    pub fn new(
        endpoint: Endpoint,
        purpose: &'static str,
        health: Arc<Part>,
        stop: CancellationToken,
    ) -> (Self, impl Future<Output = ()>) {
        let (sender, receiver) = watch::channel(None);
        let keep = async move {
            stop.run_until_cancelled(reconnect(&endpoint, purpose, &health, &sender)).await;
            if let Some(connection) = sender.send_replace(None) {
                connection.close().await;
            }
        };
        (Self(receiver), keep)
    }

    /// Waits a second at most.
    pub async fn connection(&mut self) -> Option<Arc<Connection>> {
        let open = self.0.wait_for(|current| current.as_ref().is_some_and(|connection| connection.is_open()));
        tokio::time::timeout(Duration::from_secs(1), open).await.ok()?.ok()?.clone()
    }
}

async fn reconnect(
    endpoint: &Endpoint,
    purpose: &str,
    health: &Part,
    current: &watch::Sender<Option<Arc<Connection>>>,
) {
    let mut backoff = Backoff::default();
    // Each round starts from the next node, so that one which accepts connections and then fails is left behind.
    for round in 0..=usize::MAX {
        match Connection::open(endpoint, round, purpose).await.map(Arc::new) {
            Ok(connection) => {
                let opened = Instant::now();
                current.send_replace(Some(connection.clone()));
                while connection.is_open() {
                    if connection.is_blocked() {
                        health.fail(&blocked())
                    } else {
                        health.set(State::Active)
                    }
                    let _ = tokio::time::timeout(Duration::from_secs(1), connection.ended()).await;
                }
                connection.abort();
                health.fail(&connection.lost());
                if opened.elapsed() > Duration::from_secs(10) {
                    backoff.reset();
                }
            }
            Err(error) => health.fail(&error),
        }
        tokio::time::sleep(backoff.next()).await;
    }
}
