//! Probes and metrics. None of them touches the database or the broker.

use crate::context::Context;
use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use serde_json::json;
use std::{sync::Arc, time::Duration};

/// Ready after this, even if the first try at the database is still waiting for an answer.
const START_LIMIT: Duration = Duration::from_secs(5);

pub fn routes(context: Arc<Context>) -> Router {
    let started = context.started.clone();
    tokio::spawn(async move {
        tokio::time::sleep(START_LIMIT).await;
        started.cancel();
    });
    Router::new()
        .route("/livez", get(live))
        .route("/readyz", get(ready))
        .route("/healthz", get(health))
        .route("/metrics", get(metrics))
        .with_state(context)
}

fn status(good: bool) -> StatusCode {
    if good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

/// Every wait for a dependency has a deadline, so a loop turns during an outage too.
async fn live(State(context): State<Arc<Context>>) -> impl IntoResponse {
    let reports = context.health.reports();
    let stalled = reports.iter().filter(|report| report.silent_for > context.config.stalled_after);
    let lines: String =
        stalled.map(|report| format!("{} {} has stopped turning\n", report.kind, report.name)).collect();
    (status(lines.is_empty() || context.stopping.is_cancelled()), if lines.is_empty() { "ok\n".into() } else { lines })
}

/// A sidecar's readiness is its pod's, so this waits only for the first try at setting the database up.
async fn ready(State(context): State<Arc<Context>>) -> impl IntoResponse {
    let started = context.started.is_cancelled();
    (status(started), if started { "ok\n" } else { "starting\n" })
}

async fn health(State(context): State<Arc<Context>>) -> impl IntoResponse {
    let parts = context.health.reports();
    let healthy = parts.iter().all(|part| part.healthy);
    (status(healthy), Json(json!({ "healthy": healthy, "parts": parts })))
}

async fn metrics(State(context): State<Arc<Context>>) -> impl IntoResponse {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], context.metrics.render(&context.health.reports()))
}
