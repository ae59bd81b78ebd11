//! The rows that a relay has in hand, and which of them may be published next. No I/O.
//!
//! At most one message of a key is unconfirmed, because a later one could overtake it after a nack. At most one of a
//! message id is, because returns are matched by it.

use crate::{
    message::Outgoing,
    store::{Failure, Settlement},
};
use std::{
    collections::{HashMap, HashSet, VecDeque, hash_map::Entry},
    time::Duration,
};

/// A key with more rows than this waits in the database, so that it cannot fill the window and stall the others.
pub const MAX_PER_KEY: usize = 64;
/// Over the broker's size limit a message closes the channel, and those in flight with it would have to be repeated.
const ALONE_ABOVE_BYTES: usize = 2 << 20;

/// Tenant and ordering key.
type Key = (String, String);

fn key_of(row: &Outgoing) -> Option<Key> {
    row.ordering_key.clone().map(|key| (row.tenant.clone().unwrap_or_default(), key))
}

struct Line {
    /// The row that is sendable or in flight.
    head: i64,
    followers: VecDeque<Outgoing>,
}

#[derive(Default)]
pub struct Window {
    /// Every row in hand, in flight included, with its size.
    sizes: HashMap<i64, usize>,
    bytes: usize,
    sendable: VecDeque<Outgoing>,
    lines: HashMap<Key, Line>,
    /// By the message id in flight, the rows that share it.
    in_flight: HashMap<String, VecDeque<Outgoing>>,
    /// They were in flight when the broker objected to something.
    suspects: HashSet<i64>,
    alone_in_flight: bool,
    /// Keys that the next settlement sets aside. A read that is under way does not know that yet.
    diverted: HashSet<Key>,
    settlement: Settlement,
}

impl Window {
    pub fn len(&self) -> usize {
        self.sizes.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_news(&self) -> bool {
        !self.settlement.is_empty()
    }

    /// What to tell the database, and the ids in hand. Call it only once the last read's rows have been admitted.
    pub fn take_news(&mut self) -> (Settlement, Vec<i64>) {
        self.diverted.clear();
        (std::mem::take(&mut self.settlement), self.sizes.keys().copied().collect())
    }

    pub fn admit(&mut self, row: Outgoing) {
        let (id, size) = (row.id, row.size());
        match key_of(&row) {
            None => self.sendable.push_back(row),
            Some(key) if self.diverted.contains(&key) => return self.settlement.held.push(id),
            Some(key) => match self.lines.entry(key) {
                Entry::Vacant(free) => {
                    free.insert(Line { head: id, followers: VecDeque::new() });
                    self.sendable.push_back(row);
                }
                Entry::Occupied(mut line) if line.get().followers.len() + 1 < MAX_PER_KEY => {
                    line.get_mut().followers.push_back(row)
                }
                // The whole line is set aside, and stays in hand: set-aside rows must come first in their key.
                Entry::Occupied(line) => {
                    let followers = line.get().followers.iter().map(|follower| follower.id);
                    self.settlement.held.extend(followers.chain([line.get().head, id]));
                    self.diverted.insert(line.key().clone());
                    return;
                }
            },
        }
        self.sizes.insert(id, size);
        self.bytes += size;
    }

    /// The caller publishes the row, and brings it back to `confirm`, `fail` or `suspect`.
    pub fn next(&mut self) -> Option<Outgoing> {
        while !self.alone_in_flight {
            let next = self.sendable.front()?;
            let alone = next.size() > ALONE_ABOVE_BYTES || self.suspects.contains(&next.id);
            if alone && !self.in_flight.is_empty() {
                break;
            }
            let row = self.sendable.pop_front()?;
            match self.in_flight.entry(row.message_id.clone()) {
                Entry::Occupied(mut twins) => twins.get_mut().push_back(row),
                Entry::Vacant(free) => {
                    free.insert(VecDeque::new());
                    self.alone_in_flight = alone;
                    return Some(row);
                }
            }
        }
        None
    }

    pub fn confirm(&mut self, row: Outgoing) {
        self.land(&row);
        self.forget(row.id);
        if let Some(Entry::Occupied(mut line)) = key_of(&row).map(|key| self.lines.entry(key)) {
            match line.get_mut().followers.pop_front() {
                Some(next) => {
                    line.get_mut().head = next.id;
                    self.sendable.push_back(next);
                }
                None => drop(line.remove()),
            }
        }
        self.settlement.confirmed.push((row.id, row.message_id));
    }

    /// `wait` is `None` if the row is dead. The rest of its key goes back to the database with it.
    pub fn fail(&mut self, row: &Outgoing, wait: Option<Duration>, error: String) {
        self.land(row);
        self.forget(row.id);
        self.settlement.failed.push(Failure { id: row.id, attempts: row.attempts + 1, wait, error });
        if let Some((key, line)) = key_of(row).and_then(|key| self.lines.remove_entry(&key)) {
            for follower in line.followers {
                self.forget(follower.id);
                self.settlement.held.push(follower.id);
            }
            self.diverted.insert(key);
        }
    }

    /// The row will be published again, with nothing else in flight.
    pub fn suspect(&mut self, row: Outgoing) {
        self.land(&row);
        self.suspects.insert(row.id);
        self.sendable.push_front(row);
    }

    fn land(&mut self, row: &Outgoing) {
        self.alone_in_flight = false;
        for twin in self.in_flight.remove(&row.message_id).into_iter().flatten().rev() {
            self.sendable.push_front(twin);
        }
    }

    fn forget(&mut self, id: i64) {
        self.bytes -= self.sizes.remove(&id).unwrap_or(0);
        self.suspects.remove(&id);
    }
}
