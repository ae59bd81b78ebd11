//! The operator's half of the seam. These field names are public: commands and the page print them as JSON.

use super::selectors::Selectors;
use crate::{error::Result, message::Incoming};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

#[async_trait]
pub trait Records: Send + Sync {
    async fn status(&self) -> Result<Vec<Status>>;

    /// The registered inboxes and outboxes.
    async fn names(&self) -> Result<Vec<(Side, String)>>;

    /// Matching entries with an id above `after`, in order of id.
    async fn find(&self, side: Side, filter: &Filter, after: i64, limit: usize) -> Result<Vec<Entry>>;

    /// How many entries match, and the highest id among them.
    async fn count(&self, side: Side, filter: &Filter) -> Result<(u64, i64)>;

    /// Dead and quarantined messages by their error, largest group first.
    async fn groups(&self) -> Result<Vec<Group>>;

    /// A payload is cut at `max_payload_bytes`.
    async fn record(&self, entry: &Entry, max_payload_bytes: usize) -> Result<Option<Record>>;

    /// Newest first.
    async fn audit(&self, message_id: Option<&str>, limit: usize) -> Result<Vec<Audit>>;

    /// Changes those of the ids that are still in one of the `states`, records each, and returns how many.
    /// A quarantined message is retried through `accept` instead.
    async fn apply(
        &self,
        action: Action,
        place: (Side, &str),
        ids: &[i64],
        states: &[&str],
        actor: &str,
    ) -> Result<u64>;

    /// Those of the ids that are still quarantined, whole and in order, until they pass `max_bytes`.
    async fn quarantined(&self, ids: &[i64], max_bytes: usize) -> Result<Vec<(i64, Incoming)>>;

    async fn set_paused(&self, place: (Side, &str), paused: bool, actor: &str) -> Result<()>;

    /// `None` if the inbox has never stored an event, so that any selectors will do.
    async fn selectors_in_use(&self, inbox: &str) -> Result<Option<Selectors>>;

    /// Reads only. It works before the schema is installed.
    async fn diagnose(&self, may_migrate: bool) -> Result<Vec<Finding>>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Inbox,
    Outbox,
    #[value(skip)]
    Quarantine,
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Inbox => "inbox",
            Self::Outbox => "outbox",
            Self::Quarantine => "quarantine",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Retry,
    Discard,
}

/// Every field that is set must match.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    /// Empty: any, done included.
    pub states: &'static [&'static str],
    pub id: Option<i64>,
    pub name: Option<String>,
    pub message_id: Option<String>,
    pub tenant: Option<String>,
    pub key: Option<String>,
    /// Part of the reason, in any letter case.
    pub reason: Option<String>,
    /// Exactly a [`Group`]'s reason.
    pub group: Option<String>,
    pub older_than_seconds: Option<f64>,
    pub newer_than_seconds: Option<f64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    pub side: Side,
    pub name: String,
    pub pending: u64,
    pub waiting: u64,
    pub dead: u64,
    pub quarantined: u64,
    pub held_keys: u64,
    pub oldest_due_seconds: Option<f64>,
    /// Completed or published, ever.
    pub handled: u64,
    pub paused: bool,
    pub full: bool,
    pub served: bool,
    pub active: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    pub side: Side,
    pub name: String,
    pub id: i64,
    pub state: String,
    pub message_id: Option<String>,
    pub tenant: Option<String>,
    pub source: Option<String>,
    pub revision: Option<String>,
    pub ordering_key: Option<String>,
    pub message_type: Option<String>,
    pub attempts: Option<u32>,
    pub reason: Option<String>,
    pub detail: Option<String>,
    pub copies: Option<u64>,
    pub created_at: String,
    pub age_seconds: f64,
    pub due_at: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Group {
    pub side: Side,
    pub name: String,
    /// For dead messages, the error's first line with `#` for each digit.
    pub reason: String,
    pub count: u64,
    pub last_at: String,
}

/// What there is to know about an [`Entry`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub routing_key: Option<String>,
    pub headers: Option<Box<RawValue>>,
    pub properties: Option<Box<RawValue>>,
    /// `None` once it is pruned.
    pub payload_bytes: Option<u64>,
    pub finished_at: Option<String>,
    /// The message that has this one's key.
    pub behind: Option<Blocker>,
    /// Newest first.
    pub history: Vec<Attempt>,
    /// Decoded, except for a quarantined message, which has `raw_properties` to decode it by.
    #[serde(skip)]
    pub body: Vec<u8>,
    #[serde(skip)]
    pub raw_properties: Option<Vec<u8>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Blocker {
    pub id: i64,
    pub message_id: String,
    pub state: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub attempt: u32,
    pub at: String,
    pub outcome: String,
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Audit {
    pub at: String,
    pub actor: String,
    pub role: String,
    pub action: String,
    pub side: Side,
    pub name: String,
    pub message_id: Option<String>,
    pub tenant: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Ok,
    /// It cannot be seen from here.
    Unknown,
    Warning,
    Error,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub subject: String,
    pub message: String,
}

impl Severity {
    pub fn finding(self, subject: &str, message: impl std::fmt::Display) -> Finding {
        Finding { severity: self, subject: subject.into(), message: message.to_string() }
    }
}
