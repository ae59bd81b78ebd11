//! retry, discard, pause and resume.

use super::{
    Exit, Session,
    arguments::{Filters, Place, Target},
    output,
};
use crate::{
    operator::{Change, Plan, Selection, Shelf, Tally},
    store::records::{Action, Filter, Side},
};
use anyhow::Result;
use serde_json::json;
use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

const PREVIEW_ROWS: usize = 20;

impl Session<'_> {
    pub async fn change(&self, action: Action, target: Target, conflicts_as_new: bool) -> Result<Exit> {
        let is_single = target.message_id.is_some() || target.id.is_some();
        if !is_single && target.state.is_empty() && target.filters == Filters::default() {
            output::note("Give a message id or a filter, such as `--state dead --name orders`.");
            return Ok(Exit::Usage);
        }
        if let Some(name) = &target.filters.name {
            self.operator.sides_of(name, target.filters.side).await?;
        }
        let selection = selection(action, &target);
        let plan = self.operator.plan(action, &selection).await?;
        let (verb, done) = if action == Action::Retry { ("retry", "Retried") } else { ("discard", "Discarded") };
        if plan.total() == 0 {
            output::note(match (is_single, action) {
                (false, _) => "No message matches.",
                (true, Action::Retry) => {
                    "No such message is dead, quarantined or waiting. `postbox show` says where it is."
                }
                (true, Action::Discard) => {
                    "No such message is dead or quarantined. To discard a pending one, add `--state pending`."
                }
            });
            return self.report(&Tally::default(), target.dry_run).map(|()| Exit::NoMatch);
        }
        let dry_run = target.dry_run;
        if dry_run && !self.json {
            self.preview(&plan).await?;
        } else if !dry_run && !target.yes && (plan.total() > 1 || !is_single) && !self.ask(verb, &plan).await? {
            return self.report(&Tally { matched: plan.total(), ..Tally::default() }, false).map(|()| Exit::Incomplete);
        }

        let mut shown = Instant::now();
        let progress = |tally: &Tally| {
            if shown.elapsed() > Duration::from_secs(1) {
                shown = Instant::now();
                output::note(format!("{} of {}", tally.changed + tally.left.values().sum::<u64>(), tally.matched));
            }
        };
        let tally =
            self.operator.carry_out(&plan, Change { actor: &self.actor, conflicts_as_new, dry_run }, progress).await?;
        self.report(&tally, dry_run)?;
        let (done, left) = if dry_run { (&*format!("Would {verb}"), "Would leave") } else { (done, "Left") };
        if !self.json {
            let copies = if tally.duplicates > 0 {
                format!(", of which {} had been accepted already", tally.duplicates)
            } else {
                String::new()
            };
            output::line(format!("{done} {}{copies}.", output::messages(tally.changed)))?;
            tally.left.iter().try_for_each(|(cause, count)| {
                output::line(format!("{left} {}: {cause}.", output::messages(*count)))
            })?;
        }
        if !conflicts_as_new && tally.left.keys().any(|cause| cause.contains("conflict")) {
            output::note(
                "`postbox show` compares a conflict with its original. --as-new admits it, so that both apply.",
            );
        }
        Ok(if tally.left.is_empty() || dry_run { Exit::Done } else { Exit::Incomplete })
    }

    fn report(&self, Tally { matched, changed, duplicates, left }: &Tally, dry_run: bool) -> Result<()> {
        let tally = json!({
            "matched": matched, "changed": changed, "duplicates": duplicates, "left": left, "dry_run": dry_run,
        });
        Ok(output::json(self.json.then_some(tally))?)
    }

    async fn preview(&self, plan: &Plan) -> Result<()> {
        self.print_entries(plan.parts.iter().map(|part| (part.side, part.filter.clone())).collect(), PREVIEW_ROWS).await
    }

    async fn ask(&self, verb: &str, plan: &Plan) -> Result<bool> {
        let count = output::messages(plan.total());
        if !io::stdin().is_terminal() {
            output::note(format!("This would {verb} {count}. Add --yes to go ahead, or --dry-run to see them."));
            return Ok(false);
        }
        if !self.json {
            self.preview(plan).await?;
        }
        eprint!("Really {verb} {count}? [y/N] ");
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
    }

    pub async fn set_paused(&self, Place { name, side }: Place, paused: bool) -> Result<Exit> {
        let side = self.operator.set_paused(&name, side, paused, &self.actor).await?;
        match self.json {
            true => output::json([json!({ "side": side, "name": name, "paused": paused })])?,
            false => output::line(format!("{} {} {name}.", if paused { "Paused" } else { "Resumed" }, side.name()))?,
        }
        Ok(Exit::Done)
    }
}

/// A pending message is discarded only when that is asked for: its id may have been typed for a conflict with it.
fn selection(action: Action, target: &Target) -> Selection {
    let mut shelves = target.state.clone();
    if shelves.is_empty() {
        shelves = vec![Shelf::Dead, Shelf::Quarantine];
        shelves.extend(
            (target.id.is_some() || action == Action::Retry && target.message_id.is_some()).then_some(Shelf::Pending),
        );
    }
    let (side, id) = target.id.unzip();
    // Pending goes first, so that it does not find what this command has just made pending.
    let is_chosen = |shelf: &Shelf| {
        shelves.contains(shelf) && side.is_none_or(|side| (side == Side::Quarantine) == (*shelf == Shelf::Quarantine))
    };
    Selection {
        shelves: [Shelf::Pending, Shelf::Dead, Shelf::Quarantine].into_iter().filter(is_chosen).collect(),
        side: side.or(target.filters.side),
        filter: Filter { id, message_id: target.message_id.clone(), ..target.filters.filter() },
    }
}
