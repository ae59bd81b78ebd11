//! The workload. A transfer follows from the seed and its number alone, so the checker needs nothing from postbox.

use serde::{Deserialize, Serialize};

pub const ACCOUNTS: usize = 500;
pub const OPENING_BALANCE: i64 = 1_000_000;

#[derive(Serialize, Deserialize)]
pub struct Transfer {
    pub n: usize,
    /// The ordering key. Any `ACCOUNTS` transfers in a row have different ones.
    pub from: usize,
    pub to: usize,
    pub amount: i64,
}

impl Transfer {
    pub fn nth(seed: u64, n: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed << 32 | n as u64);
        Self { n, from: n % ACCOUNTS, to: rng.usize(..ACCOUNTS), amount: rng.i64(1..1000) }
    }

    pub fn json(&self) -> String {
        serde_json::to_string(self).unwrap()
    }
}
