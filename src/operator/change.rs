//! Retry and discard, in short transactions, so that traffic flows beside a large one.

use super::{Operator, Selection};
use crate::{
    error::{Error, Result},
    identity,
    message::examined::{Examined, Reason},
    store::{
        Batch, Origin, Outcome, Register,
        records::{Action, Entry, Filter, Side},
    },
};
use serde::Serialize;
use std::collections::BTreeMap;

const BATCH_MESSAGES: usize = 1000;
const BATCH_BYTES: usize = 4 << 20;

/// What matched when it was made. Later arrivals are not part of it.
pub struct Plan {
    pub action: Action,
    pub parts: Vec<Part>,
}

pub struct Part {
    pub side: Side,
    pub filter: Filter,
    pub count: u64,
    last_id: i64,
}

#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub actor: &'a str,
    pub conflicts_as_new: bool,
    /// Only tallies. It cannot foresee a duplicate or a new conflict.
    pub dry_run: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Tally {
    pub matched: u64,
    pub changed: u64,
    /// Of the changed: quarantined messages that turned out to be copies of accepted ones.
    pub duplicates: u64,
    /// How many were not changed, by cause.
    pub left: BTreeMap<String, u64>,
}

impl Plan {
    pub fn total(&self) -> u64 {
        self.parts.iter().map(|part| part.count).sum()
    }
}

impl Tally {
    fn leave(&mut self, count: usize, cause: impl Into<String>) {
        if count > 0 {
            *self.left.entry(cause.into()).or_default() += count as u64;
        }
    }
}

impl Operator<'_> {
    pub async fn plan(&self, action: Action, selection: &Selection) -> Result<Plan> {
        let mut parts = Vec::new();
        for (side, mut filter) in selection.searches() {
            // Of pending messages, only one that waits for its next attempt can be brought forward.
            if action == Action::Retry && filter.states.contains(&"waiting") {
                filter.states = &["waiting"];
            }
            let (count, last_id) = self.store.count(side, &filter).await?;
            parts.extend((count > 0).then_some(Part { side, filter, count, last_id }));
        }
        Ok(Plan { action, parts })
    }

    pub async fn carry_out(&self, plan: &Plan, change: Change<'_>, mut progress: impl FnMut(&Tally)) -> Result<Tally> {
        let mut tally = Tally { matched: plan.total(), ..Tally::default() };
        // Held messages go first, or discarding a head would hand the next of its key to a worker.
        let held_first = plan.parts.iter().filter(|part| !change.dry_run && part.filter.states.contains(&"held"));
        let passes = held_first.map(|part| (part, Filter { states: &["held"], ..part.filter.clone() }));
        for (part, filter) in
            passes.chain(plan.parts.iter().map(|part| (part, part.filter.clone()))).collect::<Vec<_>>()
        {
            let mut after = 0;
            while after < part.last_id {
                let entries = self.store.find(part.side, &filter, after, BATCH_MESSAGES).await?;
                after = entries.last().map_or(part.last_id, |last| last.id);
                let mut by_name = BTreeMap::<&str, Vec<&Entry>>::new();
                for entry in entries.iter().filter(|entry| entry.id <= part.last_id) {
                    by_name.entry(&entry.name).or_default().push(entry);
                }
                for (name, entries) in by_name {
                    match (plan.action, part.side) {
                        (Action::Retry, Side::Quarantine) => self.readmit(name, entries, change, &mut tally).await?,
                        (action, _) => self.apply(action, entries, filter.states, change, &mut tally).await?,
                    }
                }
                progress(&tally);
            }
        }
        Ok(tally)
    }

    /// The entries are of one inbox or outbox.
    async fn apply(
        &self,
        action: Action,
        entries: Vec<&Entry>,
        states: &[&str],
        change: Change<'_>,
        tally: &mut Tally,
    ) -> Result<()> {
        let place = (entries[0].side, entries[0].name.as_str());
        let is_scheduled =
            |entry: &Entry| (action, entry.side, entry.attempts) == (Action::Retry, Side::Outbox, Some(0));
        let ids: Vec<_> = entries.iter().filter(|entry| !is_scheduled(entry)).map(|entry| entry.id).collect();
        tally.leave(entries.len() - ids.len(), "it has not failed, and only waits for its time");
        let changed = match change.dry_run {
            true => ids.len() as u64,
            false => self.store.apply(action, place, &ids, states, change.actor).await?,
        };
        tally.changed += changed;
        tally.leave(ids.len() - changed as usize, "being handled right now, or changed meanwhile");
        Ok(())
    }

    /// Puts quarantined messages through today's rules.
    async fn readmit(&self, name: &str, entries: Vec<&Entry>, change: Change<'_>, tally: &mut Tally) -> Result<()> {
        // Even once its original has been pruned, a conflict needs the flag.
        let may_enter =
            |entry: &&&Entry| change.conflicts_as_new || entry.reason.as_deref() != Some(Reason::Conflict.name());
        let mut ids: Vec<_> = entries.iter().filter(may_enter).map(|entry| entry.id).collect();
        tally.leave(entries.len() - ids.len(), "a conflict, which enters only when it is admitted as a new event");
        let Some(inbox) = self.config.inbox(name).filter(|_| !ids.is_empty()) else {
            tally.leave(ids.len(), format!("this config has no [inbox.{name}] to read it by"));
            return Ok(());
        };
        let registration = match change.dry_run {
            true => None,
            false => Some(self.store.register_inbox(inbox, Register::Selectors).await?),
        };
        if let Some(refusal) = registration.as_ref().and_then(|registration| registration.refusal.as_ref()) {
            return Err(Error::NeedsOperator(format!("inbox {name}: {refusal}")));
        }
        while !ids.is_empty() {
            let (mut found, messages): (Vec<_>, Vec<_>) =
                self.store.quarantined(&ids, BATCH_BYTES).await?.into_iter().unzip();
            let room = registration.as_ref().map_or(usize::MAX, |registration| registration.max_event_bytes);
            let messages = &identity::examine_some(inbox, room, messages).await.0;
            found.truncate(messages.len());
            let Some(last) = found.last() else { break };
            ids.retain(|id| id > last);
            let origin =
                Origin::Quarantine { ids: &found, actor: change.actor, conflicts_as_new: change.conflicts_as_new };
            let foreseen =
                |examined: &Examined| if examined.verdict.is_ok() { Outcome::Accepted } else { Outcome::Quarantined };
            let outcomes = match &registration {
                Some(registration) => {
                    self.store.accept(Batch { inbox, registration, messages, origin }).await?.outcomes().into()
                }
                None => messages.iter().map(foreseen).collect::<Vec<_>>(),
            };
            for (examined, outcome) in messages.iter().zip(&outcomes) {
                if *outcome == Outcome::Quarantined {
                    tally.leave(1, format!("quarantined again: {}", examined.refusal().reason.name()));
                } else {
                    tally.changed += 1;
                    tally.duplicates += u64::from(*outcome == Outcome::Duplicate);
                }
            }
        }
        Ok(())
    }
}
