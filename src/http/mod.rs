//! The two listeners: probes, metrics and waiting on one, and the operator's page on the other.

mod admin;
mod guard;
mod page;
mod probes;
mod wait;

use crate::context::Context;
use anyhow::{Context as _, Result};
use axum::Router;
use std::{net::SocketAddr, sync::Arc};
use tokio::{net::TcpListener, task::JoinSet};

pub async fn serve(context: &Arc<Context>, tasks: &mut JoinSet<()>) -> Result<()> {
    let waiting = Arc::new(wait::Waiting::new(context.clone()));
    tasks.spawn(waiting.clone().poll());
    listen("http", context.config.listen, probes::routes(context.clone()).merge(waiting.routes()), tasks).await?;
    if let Some(settings) = &context.config.admin {
        listen("admin", settings.listen, admin::routes(context.clone(), settings.token.clone()), tasks).await?;
    }
    Ok(())
}

async fn listen(section: &str, address: SocketAddr, routes: Router, tasks: &mut JoinSet<()>) -> Result<()> {
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} (`{section}.listen`)"))?;
    tracing::info!(section, address = %listener.local_addr()?, "listening");
    tasks.spawn(async {
        let _ = axum::serve(listener, routes.into_make_service_with_connect_info::<SocketAddr>()).await;
    });
    Ok(())
}
