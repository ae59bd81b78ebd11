//! What the sidecar's loops share.

use crate::{config::Config, health::Health, leases::Leases, metrics::Metrics, store::Store};
use std::{collections::HashMap, sync::Arc};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

pub struct Context {
    pub config: Config,
    pub store: Arc<dyn Store>,
    pub leases: Arc<Leases>,
    pub metrics: Metrics,
    pub health: Health,
    /// By inbox: rung when a message has become claimable.
    pub bells: HashMap<String, Notify>,
    /// Cancelled once the first try at setting up the database is over, however it went.
    pub started: CancellationToken,
    /// Cancelled by SIGTERM.
    pub stopping: CancellationToken,
}

impl Context {
    pub fn new(config: Config) -> Arc<Self> {
        Arc::new(Self {
            store: crate::store::open(&config),
            leases: Leases::new(),
            metrics: Metrics::new(),
            health: Health::default(),
            bells: config.inboxes.iter().map(|inbox| (inbox.name.clone(), Notify::new())).collect(),
            started: CancellationToken::new(),
            stopping: CancellationToken::new(),
            config,
        })
    }
}
