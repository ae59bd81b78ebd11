//! The seam between postbox and a database. Each operation is one transaction, with its own deadline.

mod connections;
mod portable;
mod postgres;
pub mod records;
mod schema;
pub mod selectors;

pub use schema::{Grant, VERSION as SCHEMA_VERSION};

use crate::{
    config::{Config, Engine, Inbox},
    error::Result,
    message::{Outgoing, examined::Examined},
};
use async_trait::async_trait;
use records::{Records, Status};
use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

/// Connects when it is first used.
pub fn open(config: &Config) -> Arc<dyn Store> {
    let (endpoint, connections) = (config.database.clone(), config.connections);
    match config.engine {
        Engine::Postgres => Arc::new(postgres::Postgres::new(endpoint, connections)),
        Engine::Mysql => Arc::new(portable::Portable::new(portable::Dialect::MySql, endpoint, connections)),
        Engine::Sqlite => Arc::new(portable::Portable::new(portable::Dialect::Sqlite, endpoint, connections)),
    }
}

/// What `migrate` runs on a schema at version `from`, for a DBA to run.
pub fn schema_script(engine: Engine, from: usize, grants: &[(String, Grant)]) -> Result<String> {
    match engine {
        Engine::Postgres => Ok(postgres::schema::script(from, grants)),
        Engine::Mysql => portable::schema::script(portable::Dialect::MySql, from, grants),
        Engine::Sqlite => portable::schema::script(portable::Dialect::Sqlite, from, grants),
    }
}

#[async_trait]
pub trait Store: Records {
    /// Checks that this binary can use the schema, after installing or upgrading it if `migrate` is set.
    /// Returns what it has changed, in words.
    async fn prepare(&self, migrate: bool) -> Result<Vec<&'static str>>;

    async fn grant(&self, role: &str, grant: Grant) -> Result<()>;

    /// Changes nothing if the selectors are refused. It always writes, so success shows that the database takes writes.
    async fn register_inbox(&self, inbox: &Inbox, what: Register<'_>) -> Result<Registration>;

    async fn register_outbox(&self, name: &str) -> Result<()>;

    /// Takes the wanted leases that are free, and gives up the others. With `renew`, they all last that long from now.
    /// It has a connection of its own, so that load cannot starve it. It also closes the others that are long unused.
    async fn keep_leases(&self, sidecar: &str, wanted: &[String], renew: Option<Duration>) -> Result<Grants>;

    /// Commits each message durably: as a new event, as a duplicate, or in quarantine.
    async fn accept(&self, batch: Batch<'_>) -> Result<Committed>;

    /// Unfinished messages that are not dead. It may return a higher figure, if that is below `limit`.
    async fn pending(&self, inbox: InboxId, limit: u64) -> Result<u64>;

    /// Counts abandoned attempts and wakes stranded keys. Returns the inboxes where there was something to do.
    async fn sweep(&self, inboxes: &[InboxId]) -> Result<Vec<Swept>>;

    /// Takes note of what workers have finished. One that is not `thorough` may leave a very late commit for later.
    async fn fold(&self, inboxes: &[InboxId], thorough: bool) -> Result<Vec<Folded>>;

    /// Removes some expired payloads and ids. True: there are more.
    async fn prune(&self, inboxes: &[InboxId]) -> Result<bool>;

    /// Of these inboxes, those in which a claim would find something.
    async fn claimable(&self, names: &[String]) -> Result<Vec<String>>;

    /// Of these outboxes, those that have something to publish.
    async fn outboxes_due(&self, outboxes: &[(String, Bookmark)]) -> Result<Vec<String>>;

    /// Records the broker's answers, and then reads the next rows. Safe to repeat after an error.
    async fn relay(&self, step: &RelayStep) -> Result<Fetched>;

    /// The backlogs of these inboxes and outboxes and, if asked, of the outboxes that no sidecar serves.
    async fn sample(&self, inboxes: &[String], outboxes: &[String], unserved: bool) -> Result<Vec<Status>>;
}

pub type InboxId = i32;

#[derive(Clone, Copy, PartialEq)]
pub enum Register<'a> {
    /// The selectors, retries and retention.
    Policy,
    /// For a command, whose copy of the config may not be the sidecar's.
    Selectors,
    /// The selectors even if they have changed, on this operator's word.
    Confirmed { actor: &'a str },
}

#[derive(Debug, Clone)]
pub struct Registration {
    pub id: InboxId,
    pub selectors_version: i32,
    /// The database cannot store a larger event.
    pub max_event_bytes: usize,
    pub batching: Batching,
    /// Why this config may not store messages in the inbox.
    pub refusal: Option<String>,
}

#[derive(Debug, Clone, Copy)]
pub struct Batching {
    /// The most in one batch.
    pub messages: usize,
    /// How many batches of an inbox without order the database can take side by side.
    pub at_once: usize,
}

#[derive(Debug, Default)]
pub struct Grants {
    pub held: HashSet<String>,
    /// "inbox NAME" and "outbox NAME".
    pub paused: HashSet<String>,
}

pub struct Batch<'a> {
    pub inbox: &'a Inbox,
    pub registration: &'a Registration,
    /// In order of delivery.
    pub messages: &'a [Examined],
    pub origin: Origin<'a>,
}

#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// On an ordered inbox, the batch is refused unless this sidecar holds the lease.
    Broker { sidecar: &'a str },
    /// Each message replaces the quarantined one with the matching id.
    Quarantine { ids: &'a [i64], actor: &'a str, conflicts_as_new: bool },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outcome {
    Accepted,
    Duplicate,
    Quarantined,
}

/// Only a store can make one, and only this lets a delivery be acked.
pub struct Committed(Vec<Outcome>);

impl Committed {
    /// One for each message of the batch.
    pub fn outcomes(&self) -> &[Outcome] {
        &self.0
    }
}

pub struct Swept {
    pub inbox: InboxId,
    pub changed: bool,
    /// A message has become claimable.
    pub wake: bool,
}

pub struct Folded {
    pub inbox: InboxId,
    pub done: u64,
    pub retried: u64,
    pub dead: u64,
    pub more: bool,
}

/// Lets a relay skip rows that it has seen. Only the store reads it, and the default is always safe.
#[derive(Debug, Clone, Copy, Default)]
pub struct Bookmark {
    after_id: i64,
    /// Unix seconds.
    due_from: f64,
    epoch: u64,
    since: Option<Instant>,
}

pub struct RelayStep {
    pub outbox: String,
    pub sidecar: String,
    pub bookmark: Bookmark,
    pub settlement: Settlement,
    /// To add to the outbox's total.
    pub published: u64,
    /// The ids of the rows that the relay already has.
    pub known: Vec<i64>,
    /// Nothing is read if this is 0. One row is read even if it is over `max_bytes`.
    pub max_rows: usize,
    pub max_bytes: usize,
    pub max_per_key: usize,
}

#[derive(Debug, Default)]
pub struct Settlement {
    /// Row ids and message ids.
    pub confirmed: Vec<(i64, String)>,
    pub failed: Vec<Failure>,
    /// Rows to set aside, behind the first of their key.
    pub held: Vec<i64>,
}

impl Settlement {
    pub fn is_empty(&self) -> bool {
        self.confirmed.is_empty() && self.failed.is_empty() && self.held.is_empty()
    }
}

#[derive(Debug)]
pub struct Failure {
    pub id: i64,
    pub attempts: u32,
    /// `None`: dead.
    pub wait: Option<Duration>,
    pub error: String,
}

pub struct Fetched {
    /// Each key's in the order to publish them.
    pub rows: Vec<Outgoing>,
    pub more: bool,
    pub bookmark: Bookmark,
}
