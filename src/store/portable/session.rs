//! One connection's work: a transaction that writes, or reads that take no locks.

use super::{
    mysql,
    sql::{Dialect, Row, Sql},
    sqlite,
};
use crate::{
    config::{Endpoint, Node},
    error::{Error, Result},
    store::connections::{Connections, IDLE_MARGIN},
};
use std::time::Duration;
use tokio::sync::SemaphorePermit;

/// SQLite takes at most 32,766 arguments.
const MAX_ARGUMENTS: usize = 30_000;

pub enum Connection {
    MySql(mysql::Connection),
    Sqlite(sqlite::Connection),
}

pub struct Pool {
    pub dialect: Dialect,
    pub connections: Connections<Connection>,
    writers: sqlite::Writers,
}

/// Dropping it closes the connection, which rolls back.
pub struct Session<'a> {
    pool: &'a Pool,
    connection: Connection,
    _turn: Option<sqlite::Turn<'a>>,
    _slot: SemaphorePermit<'a>,
}

#[derive(Default)]
pub struct Answer {
    pub rows: Vec<Row>,
    pub changed: u64,
}

impl Connection {
    pub async fn close(self) -> sqlx::Result<()> {
        match self {
            Self::MySql(connection) => connection.close().await,
            Self::Sqlite(_) => Ok(()),
        }
    }
}

impl Pool {
    pub fn new(dialect: Dialect, endpoint: Endpoint, size: usize) -> Self {
        Self { dialect, connections: Connections::new(endpoint, size), writers: Default::default() }
    }

    pub async fn timed<T>(&self, limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.connections.timed(limit, work).await
    }

    async fn connect(&self, node: Node) -> Result<Connection> {
        Ok(match self.dialect {
            Dialect::MySql => Connection::MySql(mysql::Connection::open(&node, &self.connections.endpoint).await?),
            Dialect::Sqlite => Connection::Sqlite(sqlite::Connection::open(&node).await?),
        })
    }

    /// Outside a transaction. It ends with [`Session::release`].
    pub async fn read(&self) -> Result<Session<'_>> {
        let (connection, slot) = self.connections.take(|node| self.connect(node)).await?;
        if let Connection::Sqlite(connection) = &connection {
            connection.check_file()?;
        }
        Ok(Session { pool: self, connection, _turn: None, _slot: slot })
    }

    /// Under READ COMMITTED on MySQL, where the server ends it if it idles for nearly as long as `limit`.
    pub async fn write(&self, limit: Duration) -> Result<Session<'_>> {
        let turn = if self.dialect == Dialect::Sqlite { Some(self.writers.turn().await) } else { None };
        let mut session = Session { _turn: turn, ..self.read().await? };
        match &mut session.connection {
            Connection::MySql(connection) => connection.begin(limit - IDLE_MARGIN).await?,
            Connection::Sqlite(connection) => connection.begin().await?,
        }
        session._turn.iter_mut().for_each(sqlite::Turn::start);
        Ok(session)
    }
}

impl Session<'_> {
    pub fn dialect(&self) -> Dialect {
        self.pool.dialect
    }

    /// For one statement's arguments.
    pub fn room(&self) -> usize {
        match &self.connection {
            Connection::MySql(connection) => connection.room,
            Connection::Sqlite(_) => sqlite::ROOM,
        }
    }

    /// Runs the text as it is.
    async fn send(&mut self, text: String, sql: &Sql<'_>) -> sqlx::Result<Answer> {
        match &mut self.connection {
            Connection::MySql(connection) => connection.send(text, sql).await,
            Connection::Sqlite(connection) => connection.send(text, sql).await,
        }
    }

    /// Any number of statements, already in this dialect.
    pub async fn script(&mut self, text: String) -> Result<()> {
        Ok(self.send(text, &Sql::default()).await.map(drop)?)
    }

    pub async fn attempt(&mut self, sql: Sql<'_>) -> sqlx::Result<Answer> {
        self.send(self.dialect().render(&sql.text), &sql).await
    }

    /// Returns how many rows it matched.
    pub async fn run(&mut self, sql: Sql<'_>) -> Result<u64> {
        Ok(self.attempt(sql).await?.changed)
    }

    pub async fn rows(&mut self, sql: Sql<'_>) -> Result<Vec<Row>> {
        Ok(self.attempt(sql).await?.rows)
    }

    pub async fn row(&mut self, sql: Sql<'_>) -> Result<Row> {
        let lost = || Error::Unavailable("the database has lost a row that postbox needs".into());
        self.rows(sql).await?.pop().ok_or_else(lost)
    }

    /// The first column, without its nulls.
    pub async fn ids(&mut self, sql: Sql<'_>) -> Result<Vec<i64>> {
        self.rows(sql).await?.iter().filter_map(|row| row.optional_int(0).transpose()).collect()
    }

    /// Inserts the rows in order, with as few statements as the database's limits allow.
    pub async fn insert(&mut self, into: &str, rows: Vec<Sql<'_>>) -> sqlx::Result<()> {
        let (mut rows, room) = (rows.into_iter().peekable(), self.room());
        while rows.peek().is_some() {
            let (mut bytes, mut arguments) = (0, 0);
            let mut fits = |row: &Sql| {
                let is_first = bytes == 0;
                bytes += row.argument_bytes() + row.text.len() + 12 * row.arguments.len();
                arguments += row.arguments.len();
                is_first || bytes < room && arguments < MAX_ARGUMENTS
            };
            let mut sql = Sql::joined(std::iter::from_fn(|| rows.next_if(&mut fits)), ",");
            sql.text.insert_str(0, &format!("insert into {into} values "));
            self.attempt(sql).await?;
        }
        Ok(())
    }

    pub async fn commit(self) -> Result<()> {
        self.end("commit").await
    }

    pub async fn roll_back(self) -> Result<()> {
        self.end("rollback").await
    }

    async fn end(mut self, verb: &str) -> Result<()> {
        match &mut self.connection {
            Connection::MySql(connection) => connection.end(verb).await?,
            Connection::Sqlite(connection) => connection.end(verb).await?,
        }
        self.release();
        Ok(())
    }

    pub fn release(self) {
        self.pool.connections.put_back(self.connection);
    }
}
