//! What is particular to SQLite: one file, and one writer at a time, shared with the application.

use super::{
    session::Answer,
    sql::{Argument, Row, Sql},
};
use crate::{
    config::Node,
    error::{Error, Result},
};
use futures_util::TryStreamExt;
use sqlx::{
    AssertSqlSafe, ConnectOptions, Either, Executor, SqliteConnection,
    error::DatabaseError,
    sqlite::{SqliteConnectOptions, SqliteError},
};
use std::{os::unix::fs::MetadataExt, path::PathBuf, time::Duration};
use tokio::{
    sync::{Mutex, MutexGuard},
    time::Instant,
};

/// A row takes at most 1,000,000,000 bytes.
pub const ROOM: usize = 900 << 20;
/// SQLite's own waits grow to 100 ms, and would miss the gaps between a busy application's transactions.
const TRY_EVERY: Duration = Duration::from_millis(1);
const LOCKED_LIMIT: Duration = Duration::from_secs(4);
const BUSY: u8 = 5;

pub struct Connection {
    db: SqliteConnection,
    path: PathBuf,
    /// The device and the inode.
    file: (u64, u64),
}

impl Connection {
    pub async fn open(node: &Node) -> Result<Self> {
        let (path, create) = (node.path().unwrap_or_default(), node.url.query() == Some("mode=rwc"));
        // A mistyped path would otherwise collect messages that no application reads.
        if !create && !path.try_exists().unwrap_or(true) {
            return Err(Error::Unavailable("the file does not exist; ?mode=rwc in the URL would create it".into()));
        }
        let options = SqliteConnectOptions::new().filename(&path).create_if_missing(create).busy_timeout(TRY_EVERY);
        let db = options.row_buffer_size(4096).disable_statement_logging().connect().await?;
        let mut connection = Self { db, file: identify(&path)?, path };
        // These last as long as this connection, and apply to no other.
        for setting in ["synchronous = full", "fullfsync = on", "cache_size = -8000", "temp_store = memory"] {
            connection.execute(&format!("pragma {setting}")).await?;
        }
        match connection.execute("pragma encoding").await?.rows.first().map(|row| row.text(0)).transpose()? {
            Some(other) if other != "UTF-8" => {
                Err(Error::NeedsOperator(format!("its encoding is {other}, and postbox needs UTF-8")))
            }
            _ => Ok(connection),
        }
    }

    /// SQLite would go on committing to a file that has been deleted or replaced.
    pub fn check_file(&self) -> Result<()> {
        match identify(&self.path)? == self.file {
            true => Ok(()),
            false => Err(Error::Unavailable(format!("{} has been replaced", self.path.display()))),
        }
    }

    pub async fn begin(&mut self) -> Result<()> {
        self.execute("begin immediate").await.map(drop)
    }

    pub async fn end(&mut self, verb: &str) -> Result<()> {
        self.execute(verb).await?;
        self.check_file()
    }

    async fn execute(&mut self, statement: &str) -> Result<Answer> {
        Ok(self.send(statement.into(), &Sql::default()).await?)
    }

    /// A statement that finds the file locked has done nothing, and can be repeated.
    pub async fn send(&mut self, text: String, sql: &Sql<'_>) -> sqlx::Result<Answer> {
        let (text, deadline) = (std::sync::Arc::<str>::from(text), Instant::now() + LOCKED_LIMIT);
        loop {
            let query = sqlx::query(AssertSqlSafe(text.clone())).persistent(false);
            let query = sql.arguments.iter().fold(query, |query, argument| match *argument {
                Argument::Text(text) => query.bind(text),
                _ => query.bind(argument.bytes()),
            });
            let collect = |mut answer: Answer, result: Either<sqlx::sqlite::SqliteQueryResult, _>| {
                match result {
                    Either::Left(done) => answer.changed += done.rows_affected(),
                    Either::Right(row) => answer.rows.push(Row::Sqlite(row)),
                }
                std::future::ready(Ok(answer))
            };
            match self.db.fetch_many(query).try_fold(Answer::default(), collect).await {
                Err(sqlx::Error::Database(error)) if primary_code(&*error) == BUSY && Instant::now() < deadline => {}
                result => return result,
            }
        }
    }
}

fn identify(path: &std::path::Path) -> Result<(u64, u64)> {
    let file = std::fs::metadata(path).map_err(|error| Error::Unavailable(format!("{}: {error}", path.display())))?;
    Ok((file.dev(), file.ino()))
}

fn primary_code(error: &dyn DatabaseError) -> u8 {
    error.code().and_then(|code| code.parse::<u32>().ok()).unwrap_or(0) as u8
}

pub fn classify(refusal: &SqliteError) -> Error {
    match primary_code(refusal) {
        BUSY => {
            Error::Unavailable("the database is locked: another process is keeping a write transaction open".into())
        }
        // Read-only, or cannot open.
        8 | 14 => Error::NeedsOperator(format!(
            "{}: postbox's user has to be able to write the file, and to create files in its directory",
            refusal.message()
        )),
        // Locked, memory, I/O, a full disk, or a race for the WAL's lock.
        6 | 7 | 10 | 13 | 15 => Error::Unavailable(refusal.message().into()),
        _ => Error::NeedsOperator(refusal.message().into()),
    }
}

/// The sidecar's writers queue here, and leave the file free a quarter of the time. SQLite has no queue of its own: an
/// application that finds it locked tries again later, and gives up after some seconds.
pub struct Writers(Mutex<Instant>);

pub struct Turn<'a> {
    free_at: MutexGuard<'a, Instant>,
    started: Option<Instant>,
}

impl Default for Writers {
    fn default() -> Self {
        Self(Mutex::new(Instant::now()))
    }
}

impl Writers {
    pub async fn turn(&self) -> Turn<'_> {
        let free_at = self.0.lock().await;
        // Short rests add up until they are worth a sleep.
        if *free_at > Instant::now() + 2 * TRY_EVERY {
            tokio::time::sleep_until(*free_at).await;
        }
        Turn { free_at, started: None }
    }
}

impl Turn<'_> {
    /// The file is now locked.
    pub fn start(&mut self) {
        self.started = Some(Instant::now());
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if let Some(started) = self.started {
            *self.free_at = started.max(*self.free_at) + started.elapsed() * 4 / 3;
        }
    }
}
