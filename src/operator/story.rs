//! Where a message is, and what has happened to it.

use super::Operator;
use crate::{
    error::Result,
    identity,
    message::{
        examined::Reason,
        fields::Properties,
        json::{Json, Value},
    },
    store::records::{Audit, Entry, Filter, Record, Side},
    text,
};
use base64::Engine;
use bytes::Bytes;
use serde::Serialize;
use std::collections::BTreeMap;

const MAX_PAYLOAD_BYTES: usize = 256 << 10;
const MAX_STORIES: usize = 20;
const MAX_ACTIONS: usize = 50;
const MAX_DIFFERENCES: usize = 50;

#[derive(Serialize)]
pub struct Trace {
    pub stories: Vec<Story>,
    /// There are more than these.
    pub more: bool,
    /// Also for a message that is gone.
    pub actions: Vec<Audit>,
}

#[derive(Serialize)]
pub struct Story {
    #[serde(flatten)]
    pub entry: Entry,
    #[serde(flatten)]
    pub record: Record,
    /// `None` once it is pruned.
    pub payload: Option<Payload>,
    /// For a conflict: the accepted event, unless it is pruned, and where their JSON differs.
    pub original: Option<Box<Story>>,
    pub differences: Vec<Difference>,
}

#[derive(Serialize)]
pub struct Payload {
    /// "text" or "base64"
    pub encoding: &'static str,
    pub content: String,
    pub truncated: bool,
}

/// The values are JSON text, and `None` where that side lacks the path.
#[derive(Serialize)]
pub struct Difference {
    pub path: String,
    pub original: Option<String>,
    pub conflict: Option<String>,
}

impl Operator<'_> {
    pub async fn trace(&self, only: Option<Side>, filter: &Filter) -> Result<Trace> {
        let mut trace = Trace { stories: Vec::new(), more: false, actions: Vec::new() };
        for side in [Side::Inbox, Side::Quarantine, Side::Outbox]
            .into_iter()
            .filter(|side| only.is_none_or(|only| only == *side))
        {
            let entries = self.store.find(side, filter, 0, MAX_STORIES + 1).await?;
            trace.more |= entries.len() > MAX_STORIES;
            for entry in entries.into_iter().take(MAX_STORIES) {
                let Some(mut story) = self.story(entry).await? else { continue };
                if side == Side::Quarantine && story.entry.reason.as_deref() == Some(Reason::Conflict.name()) {
                    self.add_original(&mut story).await?;
                }
                trace.stories.push(story);
            }
        }
        let message_id = filter.message_id.as_deref().or_else(|| trace.stories.first()?.entry.message_id.as_deref());
        if message_id.is_some() {
            trace.actions = self.store.audit(message_id, MAX_ACTIONS).await?;
        }
        Ok(trace)
    }

    async fn story(&self, entry: Entry) -> Result<Option<Story>> {
        let Some(mut record) = self.store.record(&entry, MAX_PAYLOAD_BYTES).await? else { return Ok(None) };
        let stored = Bytes::from(std::mem::take(&mut record.body));
        let payload = record.payload_bytes.map(|size| {
            let properties = record.raw_properties.as_deref().and_then(Properties::parse);
            let decoded = properties
                .and_then(|properties| identity::body::decode(&stored, &properties, MAX_PAYLOAD_BYTES).ok()?);
            Payload::new(decoded.as_ref().unwrap_or(&stored), size > stored.len() as u64)
        });
        Ok(Some(Story { entry, record, payload, original: None, differences: Vec::new() }))
    }

    async fn add_original(&self, conflict: &mut Story) -> Result<()> {
        let Entry { name, message_id, tenant, source, revision, .. } = conflict.entry.clone();
        let filter = Filter { name: Some(name), message_id, tenant: tenant.clone(), ..Filter::default() };
        let candidates = self.store.find(Side::Inbox, &filter, 0, 1000).await?;
        let same = |entry: &Entry| (&entry.tenant, &entry.source, &entry.revision) == (&tenant, &source, &revision);
        let Some(entry) = candidates.into_iter().find(same) else { return Ok(()) };
        let Some(original) = self.story(entry).await? else { return Ok(()) };
        let json =
            [&original.payload, &conflict.payload].map(|payload| Json::parse(&payload.as_ref()?.content).ok()?);
        if let [Some(first), Some(second)] = json {
            compare(String::new(), [Some(first.root()), Some(second.root())], &mut conflict.differences);
        }
        conflict.original = Some(Box::new(original));
        Ok(())
    }
}

impl Payload {
    fn new(bytes: &[u8], truncated: bool) -> Self {
        // The cut may have split a character.
        let whole_characters =
            (0..if truncated { 4 } else { 1 }).find_map(|cut| text::storable(&bytes[..bytes.len().checked_sub(cut)?]));
        match whole_characters {
            Some(content) => Self { encoding: "text", content: content.into(), truncated },
            None => {
                Self { encoding: "base64", content: base64::engine::general_purpose::STANDARD.encode(bytes), truncated }
            }
        }
    }
}

fn compare(path: String, sides: [Option<Value>; 2], found: &mut Vec<Difference>) {
    let [first, second] = sides.map(|side| side.map(Value::digest));
    if first == second || found.len() == MAX_DIFFERENCES {
        return;
    }
    match sides {
        [Some(first), Some(second)] if first.is_container_like(second) => {
            let mut parts = BTreeMap::<_, [Option<Value>; 2]>::new();
            for (side, container) in [first, second].into_iter().enumerate() {
                // Sorted by length first, so that indexes come in order.
                container
                    .parts()
                    .for_each(|(step, part)| parts.entry((step.len(), step)).or_default()[side] = Some(part));
            }
            for ((_, step), sides) in parts {
                compare(format!("{path}/{}", step.replace('~', "~0").replace('/', "~1")), sides, found);
            }
        }
        _ => {
            let [original, conflict] = sides.map(|side| side.map(|value| value.text().to_owned()));
            found.push(Difference { path, original, conflict });
        }
    }
}
