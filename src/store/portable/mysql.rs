//! What is particular to a connection to MySQL or MariaDB.

use super::{
    session::Answer,
    sql::{Row, Sql},
};
use crate::{
    config::{Endpoint, Node},
    error::{Error, Result},
};
use futures_util::TryStreamExt;
use sqlx::{
    AssertSqlSafe, ConnectOptions, Either, Executor, MySqlConnection, Row as _,
    mysql::{MySqlConnectOptions, MySqlDatabaseError, MySqlSslMode},
};
use std::{sync::Once, time::Duration};

/// A procedure keeps the mode that it was created under. Without the last part, which MySQL does not know, a GRANT to a
/// mistyped name would make MariaDB create that user, with no password.
pub const SQL_MODE: &str = "set session sql_mode = concat('STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION,PIPES_AS_CONCAT', \
                            if(version() like '%MariaDB%', ',NO_AUTO_CREATE_USER', ''))";
/// Ends a connection that a lost sidecar has left behind. A live one uses its connections more often.
const IDLE_SECONDS: u32 = 28_800;
/// Up to these sizes, arguments are written into the statement as hexadecimal. That saves a round trip, and the server
/// reads a hundred bytes faster than it prepares a parameter.
const INLINE_BYTES: usize = 64 << 10;
const INLINE_BYTES_PER_ARGUMENT: usize = 100;
/// What `_binary x''` adds to an argument.
const LITERAL_BYTES: usize = 11;
const MIN_PACKET: usize = 4 << 20;
/// For a row's names, and the protocol's framing.
const PACKET_MARGIN: usize = 64 << 10;

pub const LAX_FLUSH: &str =
    "innodb_flush_log_at_trx_commit is not 1, so a crash loses messages that were acked: set it to 1";

pub struct Connection {
    db: MySqlConnection,
    pub room: usize,
}

impl Connection {
    pub async fn open(node: &Node, endpoint: &Endpoint) -> Result<Self> {
        let mut options = MySqlConnectOptions::from_url(&node.url)?.disable_statement_logging();
        if options.get_database().is_none() {
            return Err(Error::NeedsOperator("the URL names no database, as in mysql://user@host/shop".into()));
        }
        if let Some(password) = &node.password {
            options = options.password(password);
        }
        // As MySQL's own client does. sqlx would ignore the CA.
        if node.names_ca() && matches!(options.get_ssl_mode(), MySqlSslMode::Preferred | MySqlSslMode::Required) {
            options = options.ssl_mode(MySqlSslMode::VerifyCa);
        }
        if let Some(tls) = &endpoint.tls {
            options = options.ssl_mode(MySqlSslMode::VerifyIdentity);
            if let Some(ca_file) = &tls.ca_file {
                options = options.ssl_ca(ca_file);
            }
            if let Some((cert_file, key_file)) = &tls.client_files {
                options = options.ssl_client_cert(cert_file).ssl_client_key(key_file);
            }
        }
        let mut db = options.charset("utf8mb4").collation("utf8mb4_bin").connect().await?;
        let facts = "select version(), @@read_only not in ('0', 'OFF'), @@max_allowed_packet, \
                     @@innodb_flush_log_at_trx_commit in (1, 3)";
        let facts = sqlx::raw_sql(facts).fetch_one(&mut db).await?;
        let (version, packet) =
            (facts.try_get_unchecked::<&str, _>(0)?, facts.try_get_unchecked::<u64, _>(2)? as usize);
        let is_mariadb = version.contains("MariaDB");
        let number: Vec<u32> = version.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
        if number < if is_mariadb { vec![10, 6] } else { vec![8, 0, 21] } {
            return Err(Error::NeedsOperator("postbox needs MySQL 8.0.21, MariaDB 10.6, or later".into()));
        } else if facts.try_get_unchecked(1)? {
            return Err(Error::Unavailable("it is read-only".into()));
        } else if packet < MIN_PACKET {
            return Err(Error::NeedsOperator("postbox needs a max_allowed_packet of at least 4 MiB".into()));
        } else if !facts.try_get_unchecked::<bool, _>(3)? {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| tracing::warn!("{LAX_FLUSH}"));
        }
        // The last setting keeps a long list of ids a lookup in an index.
        let settings = format!(
            "set session transaction isolation level read committed;
             {SQL_MODE}, autocommit = 1, completion_type = 0, sql_safe_updates = 0, innodb_lock_wait_timeout = 12,
               lock_wait_timeout = 12, net_read_timeout = 8, net_write_timeout = 8,
               wait_timeout = {IDLE_SECONDS}, {} = 0",
            if is_mariadb { "in_predicate_conversion_threshold" } else { "range_optimizer_max_mem_size" }
        );
        sqlx::raw_sql(AssertSqlSafe(settings)).execute(&mut db).await?;
        Ok(Self { db, room: packet - PACKET_MARGIN })
    }

    /// The server logs a warning for one that is only dropped.
    pub async fn close(self) -> sqlx::Result<()> {
        sqlx::Connection::close(self.db).await
    }

    pub async fn begin(&mut self, max_idle: Duration) -> Result<()> {
        self.execute(format!("set session wait_timeout = {}; start transaction", max_idle.as_secs())).await
    }

    pub async fn end(&mut self, verb: &str) -> Result<()> {
        self.execute(format!("{verb}; set session wait_timeout = {IDLE_SECONDS}")).await
    }

    async fn execute(&mut self, script: String) -> Result<()> {
        Ok(sqlx::raw_sql(AssertSqlSafe(script)).execute(&mut self.db).await.map(drop)?)
    }

    pub async fn send(&mut self, text: String, sql: &Sql<'_>) -> sqlx::Result<Answer> {
        let (bytes, count) = (sql.argument_bytes(), sql.arguments.len());
        let inlined_bytes = text.len() + 2 * bytes + LITERAL_BYTES * count;
        let is_small = bytes < INLINE_BYTES || bytes < INLINE_BYTES_PER_ARGUMENT * count && inlined_bytes < self.room;
        let mut results = if is_small {
            self.db.fetch_many(sqlx::raw_sql(AssertSqlSafe(inline(text, sql, inlined_bytes))))
        } else {
            let query = sqlx::query(AssertSqlSafe(text)).persistent(false);
            self.db.fetch_many(sql.arguments.iter().fold(query, |query, argument| query.bind(argument.bytes())))
        };
        let mut answer = Answer::default();
        while let Some(result) = results.try_next().await? {
            match result {
                Either::Left(done) => answer.changed += done.rows_affected(),
                Either::Right(row) => answer.rows.push(Row::MySql(row)),
            }
        }
        Ok(answer)
    }
}

fn inline(text: String, sql: &Sql, capacity: usize) -> String {
    if sql.arguments.is_empty() {
        return text;
    }
    let (mut pieces, mut inlined) = (text.split('?'), String::with_capacity(capacity));
    for (argument, piece) in sql.arguments.iter().zip(&mut pieces) {
        inlined.push_str(piece);
        match argument.bytes() {
            Some(bytes) => inlined.extend(["_binary x'", &hex::encode(bytes), "'"]),
            None => inlined.push_str("null"),
        }
    }
    inlined + pieces.next().unwrap_or_default()
}

pub fn classify(refusal: &MySqlDatabaseError) -> Error {
    let message = refusal.message().into();
    match refusal.number() {
        // A full disk, too many connections, a shutdown, a lock, a deadlock, read-only, or an ended session.
        1021 | 1114 | 1040 | 1203 | 1053 | 1205 | 1213 | 1290 | 1792 | 1836 | 1317 | 1927 | 4031 | 1152..=1161 => {
            Error::Unavailable(message)
        }
        1133 | 1410 => Error::NeedsOperator("there is no such user: create it first, or name it as USER@HOST".into()),
        _ => Error::NeedsOperator(message),
    }
}
