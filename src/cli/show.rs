//! show.

use super::{Exit, Session, arguments::Show, output};
use crate::{
    message::json::Json,
    operator::{Payload, Story},
    store::records::{Audit, Filter, Side},
    text,
};
use anyhow::Result;
use serde::Serialize;
use std::io;

const MAX_SHOWN_CHARS: usize = 4000;

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    story: &'a Story,
    actions: Vec<&'a Audit>,
}

impl Session<'_> {
    pub async fn show(&self, Show { message_id, id, name, tenant }: Show) -> Result<Exit> {
        if let Some(name) = &name {
            self.operator.sides_of(name, None).await?;
        }
        let (side, id) = id.unzip();
        let trace = self.operator.trace(side, &Filter { id, message_id, name, tenant, ..Filter::default() }).await?;
        let described = |action: &Audit| {
            let Audit { actor, role, action: verb, side, name, .. } = action;
            format!("{}  {verb} in {} {name}, by {actor} as {role}", output::time(&action.at), side.name())
        };
        if trace.stories.is_empty() {
            output::note(
                "Not found. It has not arrived, its id has passed keep_ids, it was discarded, or it was an outbox \
                 message and has been published. If its id could not be read, `postbox list quarantine` has it.",
            );
            trace.actions.iter().rev().map(described).for_each(output::note);
            return Ok(Exit::NoMatch);
        }
        if self.json {
            let line = |story| Line {
                story,
                actions: trace.actions.iter().filter(|action| concerns(action, story)).collect(),
            };
            output::json(trace.stories.iter().map(line))?;
        } else {
            for (index, story) in trace.stories.iter().enumerate() {
                if index > 0 {
                    output::line("")?;
                }
                print_story(story)?;
            }
            if !trace.actions.is_empty() {
                output::line("")?;
                output::line("Operator actions")?;
            }
            trace.actions.iter().rev().try_for_each(|action| output::line(format!("  {}", described(action))))?;
        }
        if trace.more {
            output::note("More messages have this id: narrow it down with --name or --tenant.");
        }
        Ok(Exit::Done)
    }
}

fn concerns(action: &Audit, story: &Story) -> bool {
    let same_side = (action.side == Side::Outbox) == (story.entry.side == Side::Outbox);
    same_side && action.name == story.entry.name && action.tenant == story.entry.tenant
}

/// Every line of content is indented, so that it cannot pass for one of ours.
fn field(name: &str, value: Option<impl AsRef<str>>) -> io::Result<()> {
    let Some(value) = value else { return Ok(()) };
    let (shown, mut name) = (text::shortened(value.as_ref(), MAX_SHOWN_CHARS), name);
    shown
        .lines()
        .try_for_each(|line| output::line(format!("  {:12} {}", std::mem::take(&mut name), line.replace('\t', "    "))))
}

fn print_story(Story { entry, record, payload, original, differences }: &Story) -> io::Result<()> {
    let side = if entry.side == Side::Outbox { "outbox" } else { "inbox" };
    let title = entry.message_id.as_deref().unwrap_or("A message without an id");
    output::line(format!("{title} in {side} {}: {}", entry.name, entry.state))?;
    field("id", Some(format!("{}:{}", entry.side.name(), entry.id)))?;
    field("reason", entry.reason.as_ref())?;
    field("detail", entry.detail.as_ref())?;
    field("behind", record.behind.as_ref().map(|head| format!("{}, which is {}", head.message_id, head.state)))?;
    field("tenant", entry.tenant.as_ref())?;
    field("source", entry.source.as_ref())?;
    field("revision", entry.revision.as_ref())?;
    field("key", entry.ordering_key.as_ref())?;
    field("type", entry.message_type.as_ref())?;
    field("routing key", record.routing_key.as_ref())?;
    let arrival = format!("{} ({} ago)", output::time(&entry.created_at), output::age(entry.age_seconds));
    field(if entry.side == Side::Outbox { "sent" } else { "received" }, Some(arrival))?;
    field("due", entry.due_at.as_deref().map(output::time))?;
    field("finished", record.finished_at.as_deref().map(output::time))?;
    field("copies", entry.copies.filter(|copies| *copies > 1).map(|copies| copies.to_string()))?;
    field(
        "attempts",
        entry.attempts.filter(|count| *count > 0 && record.history.is_empty()).map(|count| count.to_string()),
    )?;
    for attempt in record.history.iter().rev() {
        let error = attempt.error.as_deref().unwrap_or("rolled back without a call to fail");
        field(
            &format!("attempt {}", attempt.attempt),
            Some(format!("{}  {}: {error}", output::time(&attempt.at), attempt.outcome)),
        )?;
    }
    field("headers", record.headers.as_ref().map(|json| json.get()).filter(|json| *json != "{}"))?;
    field("properties", record.properties.as_ref().map(|json| json.get()))?;
    field("payload", Some(describe(payload.as_ref())))?;
    if let Some(original) = original {
        let (received, state) = (output::time(&original.entry.created_at), &original.entry.state);
        field("original", Some(format!("{}\nreceived {received}, and {state}", describe(original.payload.as_ref()))))?;
    }
    let is_json = |payload: &Option<Payload>| {
        payload.as_ref().is_some_and(|payload| Json::parse(&payload.content).is_ok_and(|json| json.is_some()))
    };
    if differences.is_empty()
        && is_json(payload)
        && original.as_ref().is_some_and(|original| is_json(&original.payload))
    {
        field(
            "differs",
            Some("not in any JSON value; `fingerprint = \"json:\"` ignores spacing and the order of members"),
        )?;
    }
    differences.iter().try_for_each(|difference| {
        let [was, is] = [&difference.original, &difference.conflict].map(|value| value.as_deref().unwrap_or("absent"));
        field("differs", Some(format!("{}: was {was}, is {is}", difference.path)))
    })
}

fn describe(payload: Option<&Payload>) -> String {
    match payload {
        None => "(pruned)".into(),
        Some(payload) if payload.content.is_empty() => "(empty)".into(),
        Some(payload) if payload.encoding == "text" => payload.content.clone(),
        Some(payload) => format!("(base64) {}", payload.content),
    }
}
