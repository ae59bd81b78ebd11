//! What an operator can do. The commands and the page both come here.

mod change;
pub mod doctor;
mod story;

pub use change::{Change, Plan, Tally};
pub use story::{Payload, Story, Trace};

use crate::{
    config::Config,
    error::{Error, Result},
    store::{
        Store,
        records::{Filter, Side},
    },
    text,
};
use serde::Deserialize;

#[derive(Clone, Copy)]
pub struct Operator<'a> {
    pub store: &'a dyn Store,
    pub config: &'a Config,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Shelf {
    /// Ready, waiting for a retry or a time, or behind a key
    Pending,
    /// Out of attempts, or rejected
    Dead,
    /// Kept from the application
    #[value(alias = "quarantined")]
    Quarantine,
}

pub struct Selection {
    pub shelves: Vec<Shelf>,
    /// Quarantine belongs to the inbox side.
    pub side: Option<Side>,
    pub filter: Filter,
}

impl Selection {
    pub fn searches(&self) -> Vec<(Side, Filter)> {
        let mut searches = Vec::new();
        for shelf in &self.shelves {
            let (sides, states): (&[_], &'static [_]) = match shelf {
                Shelf::Pending => (&[Side::Inbox, Side::Outbox], &["ready", "waiting", "held"]),
                Shelf::Dead => (&[Side::Inbox, Side::Outbox], &["dead"]),
                Shelf::Quarantine => (&[Side::Quarantine], &["quarantined"]),
            };
            let chosen = sides
                .iter()
                .filter(|side| self.side.is_none_or(|only| (only == Side::Outbox) == (**side == Side::Outbox)));
            searches.extend(chosen.map(|side| (*side, Filter { states, ..self.filter.clone() })));
        }
        searches
    }
}

impl Operator<'_> {
    /// The sides that have this name. A misspelt name is an error, not an empty answer.
    pub async fn sides_of(&self, name: &str, only: Option<Side>) -> Result<Vec<Side>> {
        let mut known = self.store.names().await?;
        known.retain(|(side, _)| only.is_none_or(|only| only == *side));
        let sides: Vec<_> = known.iter().filter(|(_, known)| known == name).map(|(side, _)| *side).collect();
        if !sides.is_empty() {
            return Ok(sides);
        }
        let names: Vec<_> = known.iter().map(|(_, name)| name.as_str()).collect();
        let advice = match text::suggestion(name, names.iter().copied()) {
            advice if advice.is_empty() && !names.is_empty() => format!("; there are {}", names.join(", ")),
            advice => advice,
        };
        Err(Error::NeedsOperator(format!(
            "there is no {} `{name}`{advice}",
            only.map_or("inbox or outbox", Side::name)
        )))
    }

    pub async fn set_paused(&self, name: &str, only: Option<Side>, paused: bool, actor: &str) -> Result<Side> {
        let [side] = self.sides_of(name, only).await?[..] else {
            return Err(Error::NeedsOperator(format!("`{name}` is both an inbox and an outbox: choose with --side")));
        };
        self.store.set_paused((side, name), paused, actor).await.map(|()| side)
    }
}
