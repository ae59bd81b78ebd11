//! Sets the database up, and keeps the leases. Its health is the database connection's.

use crate::{
    backoff::Backoff,
    config::Config,
    context::Context,
    error::Result,
    health::State,
    leases::POLL_EVERY,
    store::{Register, Store},
};
use std::{sync::Arc, time::Duration};

pub async fn run(context: Arc<Context>) {
    let (health, mut backoff) = (context.health.add("connection", "database"), Backoff::default());
    let (store, leases) = (&*context.store, &context.leases);
    loop {
        let result = async {
            // Also after an outage: the database that comes back may be a new one.
            if !leases.database_is_up() {
                for change in store.prepare(context.config.migrate).await? {
                    tracing::info!("{change}");
                }
                register(store, &context.config).await?;
            }
            leases.poll(store).await
        };
        let result = result.await;
        context.started.cancel();
        match result {
            Ok(()) => {
                health.set(State::Active);
                backoff.reset();
                if tokio::time::timeout(POLL_EVERY, leases.wants_changed()).await.is_ok() {
                    tokio::time::sleep(Duration::from_millis(10)).await; // others tend to follow
                }
            }
            Err(error) => {
                health.fail(&error);
                tokio::time::sleep(backoff.next()).await;
            }
        }
    }
}

/// Lets the application claim and send, whether or not the broker is there. Returns the inboxes' refusals.
pub async fn register(store: &dyn Store, config: &Config) -> Result<Vec<String>> {
    let mut refusals = Vec::new();
    for outbox in &config.outboxes {
        store.register_outbox(&outbox.name).await?;
    }
    for inbox in &config.inboxes {
        refusals.extend(
            store
                .register_inbox(inbox, Register::Policy)
                .await?
                .refusal
                .map(|why| format!("inbox {}: {why}", inbox.name)),
        );
    }
    Ok(refusals)
}
