//! `postbox run`: starts every loop, and stops them in order.

use crate::{
    broker::Link,
    config::Config,
    context::Context,
    http,
    inbox::Intake,
    outbox::{Relay, Shutdown, Watcher},
    upkeep::{Sampler, Upkeep, keeper},
};
use anyhow::{Context as _, Result, bail};
use futures_util::StreamExt;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook_tokio::Signals;
use std::{sync::Arc, time::Duration};
use tokio::{task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;

/// For storing and acking what has been received. After it the broker takes the rest back.
const INTAKE_LIMIT: Duration = Duration::from_secs(3);
/// For recording the last confirms, after the drain.
const SETTLE_LIMIT: Duration = Duration::from_secs(3);
const CLOSE_LIMIT: Duration = Duration::from_secs(1);

/// The loops of one direction, and their broker connection.
#[derive(Default)]
struct Direction {
    loops: JoinSet<()>,
    link: JoinSet<()>,
    disconnect: CancellationToken,
}

impl Direction {
    fn connect(&mut self, context: &Context, purpose: &'static str) -> Link {
        let health = context.health.add("connection", purpose);
        let (link, keep) = Link::new(context.config.broker.clone(), purpose, health, self.disconnect.clone());
        self.link.spawn(keep);
        link
    }

    async fn any_ended(&mut self) {
        tokio::select! {
            Some(_) = self.loops.join_next() => {}
            Some(_) = self.link.join_next() => {}
            else => std::future::pending().await,
        }
    }

    async fn finished(&mut self, limit: Duration) -> bool {
        timeout(limit, async { while self.loops.join_next().await.is_some() {} }).await.is_ok()
    }

    async fn close(mut self) {
        self.disconnect.cancel();
        self.link.join_next().await;
    }
}

pub async fn run(config: Config) -> Result<()> {
    // First, because process 1 ignores a signal that has no handler.
    let mut signals = Signals::new([SIGTERM, SIGINT]).context("cannot handle signals")?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "starting");
    let context = Context::new(config);
    let mut services = JoinSet::new();
    http::serve(&context, &mut services).await?;
    services.spawn(keeper::run(context.clone()));
    let upkeep = Upkeep::new(context.clone());
    services.spawn(upkeep.clone().sweep());
    services.spawn(upkeep.clone().prune());
    services.spawn(Sampler::new(upkeep).run());

    let (mut intake, mut relays, shutdown) = (Direction::default(), Direction::default(), Shutdown::default());
    if !context.config.inboxes.is_empty() {
        let link = intake.connect(&context, "consumer");
        for inbox in &context.config.inboxes {
            intake.loops.spawn(Intake::new(context.clone(), inbox.clone(), link.clone()).run());
        }
    }
    if !context.config.outboxes.is_empty() {
        let (link, watcher) = (relays.connect(&context, "publisher"), Arc::new(Watcher::default()));
        services.spawn(watcher.clone().run(context.clone()));
        for outbox in &context.config.outboxes {
            relays.loops.spawn(
                Relay::new(context.clone(), outbox.clone(), link.clone(), watcher.clone(), shutdown.clone()).run(),
            );
        }
    }

    // No loop ends by itself. One that has panicked takes the process with it, rather than leave it half alive.
    let signalled = tokio::select! {
        _ = signals.next() => true,
        _ = services.join_next() => false,
        () = intake.any_ended() => false,
        () = relays.any_ended() => false,
    };
    tracing::info!("stopping");
    tokio::select! {
        () = stop(&context, intake, relays, &shutdown, services) => tracing::info!("stopped"),
        _ = signals.next() => tracing::warn!("stopped at once, on a second signal"),
    }
    if !signalled {
        bail!("an internal loop has died");
    }
    Ok(())
}

async fn stop(
    context: &Context,
    mut intake: Direction,
    mut relays: Direction,
    shutdown: &Shutdown,
    mut services: JoinSet<()>,
) {
    context.stopping.cancel();
    if !intake.finished(INTAKE_LIMIT).await {
        tracing::warn!("some deliveries were not stored in time; the broker keeps them");
    }
    intake.close().await;

    shutdown.drain.cancel();
    if !relays.finished(context.config.drain).await {
        tracing::warn!("the outbox is not empty; its rows stay for the next sidecar");
        shutdown.halt.cancel();
        relays.finished(SETTLE_LIMIT).await;
    }
    relays.close().await;

    services.shutdown().await;
    if context.leases.database_is_up() {
        let _ = timeout(CLOSE_LIMIT, context.leases.release_all(&*context.store)).await;
    }
}
