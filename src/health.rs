//! How each loop is doing. A change of state is also the only thing that a failing loop logs, so an outage is quiet.

use crate::{error::Error, text};
use serde::Serialize;
use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

const REMIND_EVERY: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Starting,
    Active,
    /// Another replica has this work.
    Standby,
    Paused,
    /// At `max_pending`.
    Full,
    /// For a connection that reports its own trouble.
    Waiting,
    Failing,
}

#[derive(Debug, Clone, Serialize)]
pub struct Report {
    /// connection, inbox, outbox or task
    pub kind: &'static str,
    pub name: String,
    pub state: State,
    pub healthy: bool,
    pub reason: Option<String>,
    #[serde(skip)]
    pub silent_for: Duration,
}

#[derive(Default)]
pub struct Health(Mutex<Vec<Arc<Part>>>);

impl Health {
    pub fn add(&self, kind: &'static str, name: &str) -> Arc<Part> {
        let status = Status { state: State::Starting, reason: None, turned: Instant::now(), warned: None };
        let part = Arc::new(Part { kind, name: name.into(), status: Mutex::new(status) });
        self.0.lock().unwrap().push(part.clone());
        part
    }

    pub fn reports(&self) -> Vec<Report> {
        self.0.lock().unwrap().iter().map(|part| part.report()).collect()
    }
}

pub struct Part {
    kind: &'static str,
    name: String,
    status: Mutex<Status>,
}

struct Status {
    state: State,
    reason: Option<String>,
    turned: Instant,
    warned: Option<Instant>,
}

impl Part {
    /// Says that the loop still turns. Setting a state does so too.
    pub fn turn(&self) {
        self.status.lock().unwrap().turned = Instant::now();
    }

    pub fn set(&self, state: State) {
        let was = self.replace(state, None);
        if was != state && (self.kind != "task" || was == State::Failing) {
            tracing::info!(kind = self.kind, name = self.name, "{}", format!("{state:?}").to_lowercase());
        }
    }

    pub fn wait_for(&self, dependency: &str) {
        self.replace(State::Waiting, Some(format!("waiting for {dependency}")));
    }

    pub fn fail(&self, error: &Error) {
        let reason = text::inert(&text::shortened(&error.to_string(), 1000)).into_owned();
        let mut status = self.status.lock().unwrap();
        // A loop that alternates between working and failing is reported less often than it fails, too.
        let quiet = if status.state == State::Failing { REMIND_EVERY } else { REMIND_EVERY / 12 };
        if status.warned.is_none_or(|at| at.elapsed() > quiet) {
            status.warned = Some(Instant::now());
            match error {
                Error::NeedsOperator(_) => {
                    tracing::error!(kind = self.kind, name = self.name, reason, "needs an operator")
                }
                _ => tracing::warn!(kind = self.kind, name = self.name, reason, "failing; will try again"),
            }
        }
        drop(status);
        self.replace(State::Failing, Some(reason));
    }

    fn replace(&self, state: State, reason: Option<String>) -> State {
        let mut status = self.status.lock().unwrap();
        (status.reason, status.turned) = (reason, Instant::now());
        std::mem::replace(&mut status.state, state)
    }

    fn report(&self) -> Report {
        let status = self.status.lock().unwrap();
        let full = || "max_pending is reached, so the backlog stays in the broker".to_owned();
        Report {
            kind: self.kind,
            name: self.name.clone(),
            state: status.state,
            healthy: matches!(status.state, State::Active | State::Standby | State::Paused),
            reason: status.reason.clone().or_else(|| (status.state == State::Full).then(full)),
            silent_for: status.turned.elapsed(),
        }
    }
}
