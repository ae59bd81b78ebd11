//! `GET /inboxes/NAME/wait`, for applications that cannot LISTEN. However many are waiting, they share one poll.

use crate::{context::Context, health};
use axum::{
    Router,
    extract::{Path, Query, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::get,
};
use serde::Deserialize;
use std::{collections::HashMap, sync::Arc, time::Duration};
use tokio::{sync::Notify, time::timeout};

const DEFAULT_WAIT: Duration = Duration::from_secs(20);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// This replica's own messages wake a waiter at once. The poll finds the other replicas'.
const POLL_EVERY: Duration = Duration::from_millis(100);

pub struct Waiting {
    context: Arc<Context>,
    /// Each request holds a clone of its inbox's entry.
    waiters: HashMap<String, Arc<()>>,
    arrived: Notify,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    timeout: Option<String>,
}

impl Waiting {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            waiters: context.bells.keys().map(|name| (name.clone(), Arc::default())).collect(),
            arrived: Notify::new(),
            context,
        }
    }

    pub fn routes(self: Arc<Self>) -> Router {
        Router::new().route("/inboxes/{name}/wait", get(wait)).with_state(self)
    }

    pub async fn poll(self: Arc<Self>) {
        let health = self.context.health.add("task", "wait");
        loop {
            health.set(health::State::Active);
            let awaited = self.waiters.iter().filter(|(_, waiters)| Arc::strong_count(waiters) > 1);
            let names: Vec<_> = awaited.map(|(name, _)| name.clone()).collect();
            if !names.is_empty() && self.context.leases.database_is_up() {
                for name in self.context.store.claimable(&names).await.unwrap_or_default() {
                    self.context.bells[&name].notify_waiters();
                }
            }
            let _ =
                timeout(if names.is_empty() { Duration::from_secs(1) } else { POLL_EVERY }, self.arrived.notified())
                    .await;
        }
    }
}

async fn wait(
    State(waiting): State<Arc<Waiting>>,
    Path(name): Path<String>,
    Query(options): Query<Options>,
) -> Response {
    let Some(_counted) = waiting.waiters.get(&name).cloned() else {
        let known: Vec<_> = waiting.context.config.inboxes.iter().map(|inbox| inbox.name.as_str()).collect();
        return (StatusCode::NOT_FOUND, format!("no such inbox; this sidecar has: {}\n", known.join(", ")))
            .into_response();
    };
    let parse = |typed: String| match typed.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&typed).ok(),
    };
    let Some(limit) = options.timeout.map_or(Some(DEFAULT_WAIT), parse).filter(|limit| *limit <= LONGEST_WAIT) else {
        return (StatusCode::BAD_REQUEST, "timeout is a number of seconds, at most 300\n").into_response();
    };
    let rung = waiting.context.bells[&name].notified();
    waiting.arrived.notify_one();
    // Even the shortest wait has time for one look.
    match timeout(limit.max(POLL_EVERY), rung).await {
        Ok(()) => "ready\n".into_response(),
        Err(_) => StatusCode::NO_CONTENT.into_response(),
    }
}
