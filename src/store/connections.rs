//! A pool, and the deadlines of its work. sqlx's own pool pings without a deadline, and would keep a connection after a
//! cancelled query.

use crate::{
    config::{Endpoint, Node},
    error::{Error, Result, within},
};
use std::{
    sync::{
        Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};
use tokio::sync::{Semaphore, SemaphorePermit};

pub const USUAL_LIMIT: Duration = Duration::from_secs(15);
/// Short, so that a silent connection is replaced before its leases end.
pub const LEASE_LIMIT: Duration = Duration::from_secs(8);
/// A group of large payloads takes a while to delete.
pub const PRUNE_LIMIT: Duration = Duration::from_secs(60);
pub const MIGRATE_LIMIT: Duration = Duration::from_secs(120);
/// The server ends a frozen sidecar's transaction this much before its limit, and so before its leases pass on.
pub const IDLE_MARGIN: Duration = Duration::from_secs(7);
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
const UNUSED_LIMIT: Duration = Duration::from_secs(30);

/// A batch gets a second more for each 8 MiB.
pub fn limit_for(bytes: usize) -> Duration {
    USUAL_LIMIT + Duration::from_secs((bytes >> 23) as u64)
}

pub struct Connections<C> {
    pub endpoint: Endpoint,
    slots: Semaphore,
    /// With the time of their last use, the latest last.
    idle: Mutex<Vec<(C, Instant)>>,
    first_node: AtomicUsize,
    made: AtomicU64,
}

impl<C> Connections<C> {
    pub fn new(endpoint: Endpoint, size: usize) -> Self {
        let (idle, first_node, made) = Default::default();
        Self { endpoint, slots: Semaphore::new(size), idle, first_node, made }
    }

    /// Changes with each new connection, which may have reached another server.
    pub fn epoch(&self) -> u64 {
        self.made.load(Relaxed)
    }

    /// Wraps every operation. What broke one connection has probably broken the idle ones too.
    pub async fn timed<T>(&self, limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        let result = within(limit, "the database", work).await;
        if let Err(Error::Unavailable(_)) = result {
            self.idle.lock().unwrap().clear();
        }
        result
    }

    /// An idle connection, or a new one to the first node that `connect` accepts.
    pub async fn take<F>(&self, connect: impl Fn(Node) -> F) -> Result<(C, SemaphorePermit<'_>)>
    where
        F: Future<Output = Result<C>>,
    {
        let slot = self.slots.acquire().await.expect("the semaphore is never closed");
        if let Some((idle, _)) = self.idle.lock().unwrap().pop() {
            return Ok((idle, slot));
        }
        let nodes = self.endpoint.nodes().map_err(Error::NeedsOperator)?;
        let (first, mut failure) = (self.first_node.load(Relaxed), None::<Error>);
        for index in (first..first + nodes.len()).map(|index| index % nodes.len()) {
            self.first_node.store(index, Relaxed);
            match within(CONNECT_LIMIT, "it", connect(nodes[index].clone())).await {
                Ok(connection) => {
                    self.made.fetch_add(1, Relaxed);
                    return Ok((connection, slot));
                }
                Err(error) => {
                    let (node, error) = (&nodes[index], nodes[index].explain(error));
                    let error = error.context(format!("cannot use the database at {}", node.address()));
                    failure = Some(failure.into_iter().fold(error, Error::context));
                }
            }
        }
        Err(failure.expect("an endpoint has at least one node"))
    }

    /// Only for one that has finished its work.
    pub fn put_back(&self, connection: C) {
        self.idle.lock().unwrap().push((connection, Instant::now()));
    }

    /// So that a standby, or a quiet sidecar, leaves the server's connections to the application.
    pub fn close_unused<F>(&self, close: impl Fn(C) -> F)
    where
        F: Future<Output = sqlx::Result<()>> + Send + 'static,
    {
        for (connection, _) in self.idle.lock().unwrap().extract_if(.., |(_, used)| used.elapsed() > UNUSED_LIMIT) {
            tokio::spawn(tokio::time::timeout(CONNECT_LIMIT, close(connection)));
        }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::Database(refusal) => super::portable::classify(&*refusal).unwrap_or_else(|| {
                super::postgres::classify(&refusal.code().unwrap_or_default(), refusal.message().into())
            }),
            sqlx::Error::Io(error) => Self::Unavailable(error.to_string()),
            sqlx::Error::Protocol(_) => Self::Unavailable(error.to_string()),
            _ => Self::NeedsOperator(error.to_string()),
        }
    }
}
