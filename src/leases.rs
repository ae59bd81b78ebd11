//! Which work this replica does alone, and what is paused. One poll keeps all of it current.

use crate::{
    error::Result,
    store::{Grants, Store},
};
use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};
use tokio::sync::{Notify, watch};

pub const POLL_EVERY: Duration = Duration::from_secs(1);
const RENEW_EVERY: Duration = Duration::from_millis(2500);
/// How long after a crash or a freeze the others take over.
const TERM: Duration = Duration::from_secs(10);
/// The holder lets go this much earlier. Safety does not rest on it: the database checks the lease with each batch.
const MARGIN: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Known {
    grants: Grants,
    /// What the poll asked for.
    asked: Vec<String>,
    /// When the last renewal that worked was sent.
    renewed: Option<Instant>,
    reachable: bool,
}

pub struct Leases {
    pub sidecar: String,
    wanted: Mutex<BTreeSet<String>>,
    wants_changed: Notify,
    known: watch::Sender<Known>,
}

/// A wish for a lease. Dropping it gives the lease up.
pub struct Lease {
    leases: Arc<Leases>,
    name: String,
}

impl Leases {
    pub fn new() -> Arc<Self> {
        let (wanted, wants_changed, known) = Default::default();
        Arc::new(Self { sidecar: format!("{:032x}", fastrand::u128(..)), wanted, wants_changed, known })
    }

    pub fn want(self: &Arc<Self>, name: String) -> Lease {
        self.wanted.lock().unwrap().insert(name.clone());
        self.wants_changed.notify_one();
        Lease { leases: self.clone(), name }
    }

    pub fn database_is_up(&self) -> bool {
        self.known.borrow().reachable
    }

    pub fn is_paused(&self, side: &str, name: &str) -> bool {
        let paused = &self.known.borrow().grants.paused;
        !paused.is_empty() && paused.contains(&format!("{side} {name}"))
    }

    /// Waits for the next poll, or a little longer than one should take.
    pub async fn next_poll(&self) {
        let _ = tokio::time::timeout(POLL_EVERY * 3 / 2, self.known.subscribe().changed()).await;
    }

    pub async fn wants_changed(&self) {
        self.wants_changed.notified().await;
    }

    pub async fn poll(&self, store: &dyn Store) -> Result<()> {
        let asked: Vec<_> = self.wanted.lock().unwrap().iter().cloned().collect();
        let (sent, renewed) = (Instant::now(), self.known.borrow().renewed);
        let renew = renewed.is_none_or(|at| at.elapsed() > RENEW_EVERY);
        let result = store.keep_leases(&self.sidecar, &asked, renew.then_some(TERM)).await;
        let mut grants = result.inspect_err(|_| self.known.send_modify(|known| known.reachable = false))?;
        // One that was given up during the poll may be gone by the time that it is wanted again.
        grants.held.retain(|name| self.wanted.lock().unwrap().contains(name));
        self.known.send_replace(Known {
            grants,
            asked,
            renewed: if renew { Some(sent) } else { renewed },
            reachable: true,
        });
        Ok(())
    }

    pub async fn release_all(&self, store: &dyn Store) -> Result<()> {
        store.keep_leases(&self.sidecar, &[], Some(Duration::ZERO)).await.map(drop)
    }
}

impl Lease {
    pub fn is_held(&self) -> bool {
        let known = self.leases.known.borrow();
        known.renewed.is_some_and(|at| at.elapsed() < TERM - MARGIN) && known.grants.held.contains(&self.name)
    }

    /// A poll has asked for it, and another replica has it.
    pub fn is_taken(&self) -> bool {
        let known = self.leases.known.borrow();
        known.reachable && known.asked.contains(&self.name) && !known.grants.held.contains(&self.name)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leases.wanted.lock().unwrap().remove(&self.name);
        self.leases.known.send_if_modified(|known| {
            known.grants.held.remove(&self.name);
            known.asked.retain(|name| *name != self.name);
            false
        });
        self.leases.wants_changed.notify_one();
    }
}
