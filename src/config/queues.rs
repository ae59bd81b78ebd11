//! `[inbox.NAME]` and `[outbox.NAME]`.

use super::reader::{Item, Table};
use crate::{backoff::Retry, message::selector::Selector};
use std::{collections::BTreeMap, time::Duration};
use toml::de::DeValue;

const DAY: Duration = Duration::from_secs(86_400);
const CENTURY: Duration = Duration::from_secs(100 * 31_557_600);

#[derive(Debug, Clone)]
pub struct Inbox {
    pub name: String,
    pub queue: String,
    pub message_id: Vec<Selector>,
    pub tenant: Vec<Selector>,
    pub source: Vec<Selector>,
    pub revision: Vec<Selector>,
    pub ordering_key: Vec<Selector>,
    pub message_type: Vec<Selector>,
    pub fingerprint: Vec<Selector>,
    /// Broker users and their tenants, where `*` is any.
    pub senders: Option<BTreeMap<String, Vec<String>>>,
    pub dead_letter_conflicts: bool,
    pub dead_holds_key: bool,
    pub retry: Retry,
    pub claim_timeout: Duration,
    pub keep_payloads: Duration,
    pub keep_ids: Duration,
    pub max_pending: u64,
    pub max_size: usize,
    pub prefetch: u16,
    pub declare: Option<QueueDeclaration>,
}

#[derive(Debug, Clone)]
pub struct QueueDeclaration {
    pub quorum: bool,
    pub bindings: Vec<Binding>,
    pub arguments: Vec<(String, Argument)>,
}

#[derive(Debug, Clone)]
pub enum Argument {
    Bool(bool),
    Integer(i64),
    Text(String),
}

#[derive(Debug, Clone)]
pub struct Binding {
    pub exchange: String,
    pub routing_key: String,
    /// If given, a missing exchange is declared with this type.
    pub exchange_type: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Outbox {
    pub name: String,
    pub exchange: String,
    pub routing_key: String,
    pub retry: Retry,
    /// If given, a missing exchange is declared with this type.
    pub exchange_type: Option<String>,
}

impl Inbox {
    pub fn is_ordered(&self) -> bool {
        !self.ordering_key.is_empty()
    }

    /// The selectors that decide which event a message is, and whose turn it is.
    pub fn identity_selectors(&self) -> [(&'static str, &[Selector]); 5] {
        [
            ("message_id", &self.message_id),
            ("tenant", &self.tenant),
            ("source", &self.source),
            ("revision", &self.revision),
            ("ordering_key", &self.ordering_key),
        ]
    }

    pub(super) fn read(name: &str, table: &mut Table) -> Self {
        let mut selectors = |key, default: Option<&str>| match table.get(key) {
            Some(item) if item.list().is_empty() => item.refuse("needs at least one selector").unwrap_or_default(),
            Some(item) => item.list().iter().filter_map(|item| item.parsed(str::parse)).collect(),
            None => Vec::from_iter(default.map(|property| Selector::Property(property.into()))),
        };
        let inbox = Self {
            name: name.into(),
            message_id: selectors("message_id", Some("message_id")),
            tenant: selectors("tenant", None),
            source: selectors("source", None),
            revision: selectors("revision", None),
            ordering_key: selectors("ordering_key", None),
            message_type: selectors("message_type", Some("type")),
            fingerprint: selectors("fingerprint", None),
            queue: table.get("queue").and_then(|item| read_nonempty(&item)).unwrap_or_else(|| name.into()),
            senders: table.get("senders").and_then(|item| read_senders(&item)),
            dead_letter_conflicts: (table.get("on_conflict"))
                .and_then(|item| item.choice(&[("quarantine", false), ("dead_letter", true)]))
                .unwrap_or(false),
            dead_holds_key: (table.get("on_dead"))
                .and_then(|item| item.choice(&[("hold", true), ("continue", false)]))
                .unwrap_or(true),
            retry: read_retry(table.section("retry")),
            claim_timeout: (table.get("claim_timeout"))
                .and_then(|item| item.duration(Duration::from_millis(100)..=DAY))
                .unwrap_or(Duration::from_secs(300)),
            keep_payloads: table
                .get("keep_payloads")
                .and_then(|item| item.duration(Duration::ZERO..=CENTURY))
                .unwrap_or(DAY),
            keep_ids: (table.get("keep_ids"))
                .and_then(|item| item.duration(Duration::from_secs(1)..=CENTURY))
                .unwrap_or(14 * DAY),
            max_pending: table.get("max_pending").and_then(|item| item.integer(1..=i64::MAX)).unwrap_or(1_000_000)
                as u64,
            max_size: table.get("max_size").and_then(|item| item.parsed(parse_size)).unwrap_or(64 << 20),
            prefetch: table.get("prefetch").and_then(|item| item.integer(1..=65_535)).unwrap_or(6000) as u16,
            declare: table.get("declare").and_then(|item| item.table()).map(read_declaration),
        };
        if let Some(item) = table.get("keep_payloads").filter(|_| inbox.keep_payloads > inbox.keep_ids) {
            item.refuse::<()>("cannot be longer than keep_ids: a payload goes with its id");
        }
        let names_tenants = inbox.senders.iter().flat_map(BTreeMap::values).flatten().any(|tenant| tenant != "*");
        if let Some(item) = table.get("senders").filter(|_| names_tenants && inbox.tenant.is_empty()) {
            item.refuse::<()>(
                "names tenants, so the inbox needs a `tenant` selector; [\"*\"] allows a sender without one",
            );
        }
        Self { keep_payloads: inbox.keep_payloads.min(inbox.keep_ids), ..inbox }
    }
}

impl Outbox {
    pub(super) fn read(name: &str, table: &mut Table) -> Self {
        let declare = table.get("declare").and_then(|item| item.table());
        let outbox = Self {
            name: name.into(),
            exchange: table.get("exchange").and_then(|item| item.short_string()).unwrap_or_default(),
            routing_key: table.get("routing_key").and_then(|item| item.short_string()).unwrap_or_else(|| name.into()),
            retry: read_retry(table.section("retry")),
            exchange_type: declare.map(|mut declare| {
                declare.get("type").and_then(|item| item.parsed(parse_exchange_type)).unwrap_or_else(|| "topic".into())
            }),
        };
        if outbox.exchange_type.is_some() && outbox.exchange.is_empty() {
            table.refuse("`declare` needs an `exchange`: the default exchange always exists");
        }
        outbox
    }
}

fn read_nonempty(item: &Item) -> Option<String> {
    Some(item.short_string()?).filter(|name| !name.is_empty()).or_else(|| item.refuse("cannot be empty"))
}

fn read_senders(item: &Item) -> Option<BTreeMap<String, Vec<String>>> {
    let tenants = |item: Item| item.list().iter().filter_map(Item::string).collect();
    let senders: BTreeMap<_, _> =
        item.table()?.all().into_iter().map(|(user, item)| (user.into(), tenants(item))).collect();
    if senders.is_empty() { item.refuse("is empty, which would quarantine every message") } else { Some(senders) }
}

fn read_retry(mut table: Table) -> Retry {
    let default = Retry::default();
    let max_attempts = table.get("max_attempts").and_then(|item| item.integer(1..=1_000_000));
    let [first, max] =
        ["first", "max"].map(|key| table.get(key).and_then(|item| item.duration(Duration::ZERO..=30 * DAY)));
    if first.zip(max).is_some_and(|(first, max)| first > max) {
        table.refuse("`first` is longer than `max`");
    }
    Retry {
        max_attempts: max_attempts.map_or(default.max_attempts, |count| count as u32),
        first: first.unwrap_or(default.first),
        max: max.unwrap_or(default.max.max(first.unwrap_or_default())),
    }
}

fn read_declaration(mut table: Table) -> QueueDeclaration {
    let binding = |item: &Item| {
        let mut table = item.table()?;
        let routing_key = table.get("routing_key").and_then(|item| item.short_string()).unwrap_or_default();
        let exchange_type = table.get("exchange_type").and_then(|item| item.parsed(parse_exchange_type));
        let exchange = table.get("exchange").or_else(|| item.refuse("a binding needs an `exchange`"))?;
        Some(Binding { exchange: read_nonempty(&exchange)?, routing_key, exchange_type })
    };
    let argument = |(name, item): (&str, Item)| {
        let value = match item.value() {
            _ if name.len() > 255 => item.refuse("the name is longer than 255 bytes")?,
            DeValue::Boolean(value) => Argument::Bool(*value),
            DeValue::Integer(_) => Argument::Integer(item.integer(i64::MIN..=i64::MAX)?),
            _ => Argument::Text(item.string()?),
        };
        Some((name.to_owned(), value))
    };
    QueueDeclaration {
        quorum: table.get("type").and_then(|item| item.choice(&[("quorum", true), ("classic", false)])).unwrap_or(true),
        bindings: table.get("bindings").iter().flat_map(Item::list).filter_map(|item| binding(&item)).collect(),
        arguments: table.section("arguments").all().into_iter().filter_map(argument).collect(),
    }
}

fn parse_exchange_type(typed: &str) -> Result<String, String> {
    let known =
        ["direct", "fanout", "topic", "headers"].contains(&typed) || typed.starts_with("x-") && typed.len() < 256;
    known
        .then(|| typed.into())
        .ok_or_else(|| format!("`{typed}` is not direct, fanout, topic, headers or a plugin's x-NAME"))
}

fn parse_size(typed: &str) -> Result<usize, String> {
    let bytes = typed
        .parse::<bytesize::ByteSize>()
        .ok()
        .map(|size| size.as_u64())
        .filter(|size| (1..=256 << 20).contains(size));
    bytes.map(|size| size as usize).ok_or_else(|| r#"expected a size of at most "256MiB", such as "16MiB""#.into())
}
