//! Errors, classed by the response they need. A bad message is not one of them: it is quarantined, or dead.

use std::{future::Future, time::Duration};

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// Likely to pass by itself: wait and try again.
    #[error("{0}")]
    Unavailable(String),
    /// Lasts until someone changes a setting, a grant or the config.
    #[error("{0}")]
    NeedsOperator(String),
    /// This sidecar's lease or rules are out of date: drop the work in hand and start over.
    #[error("{0}")]
    Superseded(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn context(mut self, what: impl std::fmt::Display) -> Self {
        let (Self::Unavailable(text) | Self::NeedsOperator(text) | Self::Superseded(text)) = &mut self;
        *text = format!("{what}: {text}");
        self
    }
}

/// Neither the database driver nor the broker client has deadlines of its own.
pub async fn within<T>(limit: Duration, what: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = || Error::Unavailable(format!("no answer from {what} in {} seconds", limit.as_secs()));
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| Err(late()))
}
