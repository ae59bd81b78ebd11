//! status and list.

use super::{Exit, Session, arguments::List, output};
use crate::{
    operator::Selection,
    store::records::{Entry, Filter, Side, Status},
    text,
};
use anyhow::Result;

const TABLE_ROWS: usize = 100;
const PAGE_ROWS: usize = 2000;

impl Session<'_> {
    pub async fn status(&self, name: Option<String>) -> Result<Exit> {
        let mut all = self.operator.store.status().await?;
        if let Some(name) = name {
            self.operator.sides_of(&name, None).await?;
            all.retain(|status| status.name == name);
        }
        if self.json {
            output::json(&all)?;
        } else if all.is_empty() {
            output::note("No inbox or outbox is registered yet: start `postbox run`.");
        } else {
            let headings =
                ["SIDE", "NAME", "PENDING>", "OLDEST DUE>", "DEAD>", "QUARANTINED>", "HELD KEYS>", "ACTIVE", "NOTE"];
            output::table(headings, all.iter().map(status_row))?;
        }
        Ok(Exit::Done)
    }

    pub async fn list(&self, list: List) -> Result<Exit> {
        let filter = Filter { name: list.name.or(list.filters.name.clone()), ..list.filters.filter() };
        if let Some(name) = &filter.name {
            self.operator.sides_of(name, list.filters.side).await?;
        }
        let selection = Selection { shelves: vec![list.state], side: list.filters.side, filter };
        let limit = list.limit.unwrap_or(if self.json { usize::MAX } else { TABLE_ROWS });
        self.print_entries(selection.searches(), limit).await?;
        Ok(Exit::Done)
    }

    pub async fn print_entries(&self, searches: Vec<(Side, Filter)>, limit: usize) -> Result<()> {
        let (mut left, mut table, mut cut) = (limit, Vec::new(), false);
        for (side, filter) in searches {
            let mut after = Some(0);
            while let Some(id) = after.filter(|_| !cut) {
                let wanted = left.saturating_add(1).min(PAGE_ROWS);
                let mut page = self.operator.store.find(side, &filter, id, wanted).await?;
                after = page.get(wanted - 1).map(|last| last.id);
                cut = page.len() > left;
                page.truncate(left);
                left -= page.len();
                if self.json { output::json(&page)? } else { table.extend(page.iter().map(entry_row)) }
            }
        }
        if !table.is_empty() {
            output::table(
                ["ID", "NAME", "MESSAGE ID", "TENANT", "KEY", "STATE", "ATTEMPTS>", "AGE>", "REASON"],
                table,
            )?;
        } else if !self.json && !cut {
            output::note("None.");
        }
        if cut {
            output::note(format!("These are the first {limit}. `postbox list` shows more with --limit."));
        }
        Ok(())
    }
}

fn status_row(status: &Status) -> [String; 9] {
    let waiting = format!("{} waiting for a retry or a set time", status.waiting);
    let work = if status.side == Side::Inbox { "consuming" } else { "relaying" };
    let idle = format!("not {work}: the sidecar's /healthz says why");
    let notes = [
        (status.paused, "paused"),
        (!status.served, "no sidecar serves it"),
        (status.served && status.active.is_none() && !status.paused && !status.full, &idle),
        (status.full, "at max_pending, so the backlog stays in the broker"),
        (status.waiting > 0, &waiting),
    ];
    [
        status.side.name().into(),
        status.name.clone(),
        status.pending.to_string(),
        status.oldest_due_seconds.map_or_else(|| "-".into(), output::age),
        status.dead.to_string(),
        if status.side == Side::Inbox { status.quarantined.to_string() } else { "-".into() },
        status.held_keys.to_string(),
        status.active.clone().unwrap_or_else(|| "-".into()),
        notes.iter().filter(|(applies, _)| *applies).map(|(_, note)| *note).collect::<Vec<_>>().join("; "),
    ]
}

fn entry_row(entry: &Entry) -> [String; 9] {
    let label = |label: &Option<String>| label.clone().unwrap_or_default();
    let reason =
        [&entry.reason, &entry.detail].into_iter().flatten().map(String::as_str).collect::<Vec<_>>().join(": ");
    [
        format!("{}:{}", entry.side.name(), entry.id),
        entry.name.clone(),
        label(&entry.message_id),
        label(&entry.tenant),
        label(&entry.ordering_key),
        if entry.side == Side::Quarantine { String::new() } else { entry.state.clone() },
        entry.attempts.map_or_default(|count| count.to_string()),
        output::age(entry.age_seconds),
        text::shortened(reason.trim_start().lines().next().unwrap_or_default(), 160).into(),
    ]
}
