//! The operator's page: its files, and the JSON that it reads and sends. It is private to the page.

use super::{guard::guard, page::FILES};
use crate::{
    config::Secret,
    context::Context,
    error::Error,
    operator::{Change, Operator, Selection, Shelf, Tally, Trace},
    store::records::{Action, Audit, Entry, Filter, Group, Side, Status},
};
use axum::{
    Json, Router,
    extract::{ConnectInfo, Query, State},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::json;
use std::{net::SocketAddr, sync::Arc};

const PAGE_SIZE: usize = 50;

type Shared = State<Arc<Context>>;
type Reply<T> = Result<Json<T>, Failure>;

pub fn routes(context: Arc<Context>, token: Option<Secret>) -> Router {
    let mut routes = Router::new()
        .route("/api/status", get(status))
        .route("/api/groups", get(groups))
        .route("/api/entries", get(entries))
        .route("/api/stories", get(stories))
        .route("/api/actions", get(actions))
        .route("/api/change", post(change))
        .route("/api/pause", post(pause));
    for (name, content) in FILES {
        let (path, kind) = match name.rsplit('.').next() {
            Some("html") => ("", "text/html; charset=utf-8"),
            Some("css") => (*name, "text/css; charset=utf-8"),
            Some("svg") => (*name, "image/svg+xml"),
            _ => (*name, "text/javascript; charset=utf-8"),
        };
        routes = routes.route(&format!("/{path}"), get(([(CONTENT_TYPE, kind)], *content)));
    }
    routes.with_state(context).layer(middleware::from_fn_with_state(token, guard))
}

struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = if matches!(self.0, Error::Unavailable(_)) {
            StatusCode::SERVICE_UNAVAILABLE
        } else {
            StatusCode::CONFLICT
        };
        (status, Json(json!({ "error": self.0.to_string() }))).into_response()
    }
}

/// A misspelt field would widen a change, so it is refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Wanted {
    state: Option<Shelf>,
    side: Option<Side>,
    name: Option<String>,
    id: Option<i64>,
    message_id: Option<String>,
    group: Option<String>,
    after: Option<i64>,
}

impl Wanted {
    fn filter(&self) -> Filter {
        let (name, message_id, group) = (self.name.clone(), self.message_id.clone(), self.group.clone());
        Filter { id: self.id, name, message_id, group, ..Filter::default() }
    }

    fn selection(&self) -> Result<Selection, Error> {
        let shelf = self.state.ok_or_else(|| Error::NeedsOperator("`state` is missing".into()))?;
        Ok(Selection { shelves: vec![shelf], side: self.side, filter: self.filter() })
    }
}

fn operator(context: &Context) -> Operator<'_> {
    Operator { store: &*context.store, config: &context.config }
}

async fn status(State(context): Shared) -> Reply<Vec<Status>> {
    Ok(Json(context.store.status().await?))
}

async fn groups(State(context): Shared) -> Reply<Vec<Group>> {
    Ok(Json(context.store.groups().await?))
}

async fn actions(State(context): Shared) -> Reply<Vec<Audit>> {
    Ok(Json(context.store.audit(None, PAGE_SIZE).await?))
}

/// One page of one side, so `side` has to be given unless the state is quarantine.
async fn entries(State(context): Shared, Query(wanted): Query<Wanted>) -> Reply<Vec<Entry>> {
    let Some((side, filter)) = wanted.selection()?.searches().into_iter().next() else { return Ok(Json(Vec::new())) };
    Ok(Json(context.store.find(side, &filter, wanted.after.unwrap_or(0), PAGE_SIZE).await?))
}

/// By `message_id`, or by `side` and `id`.
async fn stories(State(context): Shared, Query(wanted): Query<Wanted>) -> Reply<Trace> {
    if wanted.message_id.is_none() && wanted.id.and(wanted.side).is_none() {
        return Err(Error::NeedsOperator("give a `message_id`, or a `side` and an `id`".into()).into());
    }
    Ok(Json(operator(&context).trace(wanted.side, &wanted.filter()).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ChangeRequest {
    action: Action,
    wanted: Wanted,
    #[serde(default)]
    dry_run: bool,
    #[serde(default)]
    as_new: bool,
    /// The count that the person agreed to.
    at_most: Option<u64>,
    actor: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PauseRequest {
    side: Side,
    name: String,
    paused: bool,
    actor: Option<String>,
}

/// The name is only what the person typed, so the address is recorded with it.
fn actor(name: Option<&str>, peer: SocketAddr) -> String {
    let name = name.map(str::trim).filter(|name| !name.is_empty()).unwrap_or("someone");
    format!("{} on the page, from {}", crate::text::inert(&crate::text::shortened(name, 80)), peer.ip())
}

async fn change(
    State(context): Shared,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Json(request): Json<ChangeRequest>,
) -> Reply<Tally> {
    // Closing the tab does not stop a bulk change halfway.
    let work = tokio::spawn(async move {
        let (operator, actor) = (operator(&context), actor(request.actor.as_deref(), peer));
        let plan = operator.plan(request.action, &request.wanted.selection()?).await?;
        if request.dry_run {
            return Ok(Tally { matched: plan.total(), ..Tally::default() });
        }
        if let Some(agreed) = request.at_most.filter(|agreed| plan.total() > *agreed) {
            let now = plan.total();
            return Err(Error::NeedsOperator(format!("{now} messages match now, not {agreed}, so none was changed")));
        }
        operator
            .carry_out(&plan, Change { actor: &actor, conflicts_as_new: request.as_new, dry_run: false }, |_| ())
            .await
    });
    Ok(Json(work.await.map_err(|error| Error::Unavailable(error.to_string()))??))
}

async fn pause(
    State(context): Shared,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Json(request): Json<PauseRequest>,
) -> Reply<()> {
    operator(&context)
        .set_paused(&request.name, Some(request.side), request.paused, &actor(request.actor.as_deref(), peer))
        .await?;
    Ok(Json(()))
}
