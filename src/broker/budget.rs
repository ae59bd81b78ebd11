//! Bounds the bytes of the messages in one stage: deliveries that are not yet stored, or publishes not yet written.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};
use tokio::sync::Notify;

pub struct Budget {
    limit: usize,
    used: AtomicUsize,
    freed: Notify,
}

/// Gives its bytes back when dropped.
pub struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0), freed: Notify::new() })
    }

    /// Never waits: one message may exceed the limit, and the next one waits instead.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        self.used.fetch_add(bytes, Relaxed);
        Charge { budget: self.clone(), bytes }
    }

    pub fn has_room(&self) -> bool {
        self.used.load(Relaxed) < self.limit
    }

    pub async fn room(&self) {
        loop {
            let freed = self.freed.notified();
            if self.has_room() {
                return;
            }
            freed.await;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.budget.used.fetch_sub(self.bytes, Relaxed) >= self.budget.limit {
            self.budget.freed.notify_waiters();
        }
    }
}
