//! Transactions. Everything runs in an explicit one with local settings and unnamed statements, so that it also works
//! through PgBouncer in transaction mode.

use crate::{
    config::{Endpoint, Node},
    error::{Error, Result},
    store::connections::{Connections, IDLE_MARGIN, USUAL_LIMIT},
};
use sqlx::{
    AssertSqlSafe, ConnectOptions, PgConnection, Postgres, Row,
    postgres::{PgArguments, PgConnectOptions, PgRow, PgSslMode},
    query::Query,
};
use std::{ops::Deref, time::Duration};
use tokio::sync::SemaphorePermit;

pub struct Pool(Connections<PgConnection>);

/// Dropping it closes the connection, which rolls back.
pub struct Transaction<'a> {
    pool: &'a Pool,
    pub db: PgConnection,
    _slot: SemaphorePermit<'a>,
}

impl Deref for Pool {
    type Target = Connections<PgConnection>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Pool {
    pub fn new(endpoint: Endpoint, size: usize) -> Self {
        Self(Connections::new(endpoint, size))
    }

    /// Runs `first` in the same round trip as the BEGIN, and returns its rows.
    pub async fn begin(&self, limit: Duration, first: &str) -> Result<(Transaction<'_>, Vec<PgRow>)> {
        let (mut db, slot) = self.take(|node| self.connect(node)).await?;
        let (statement_ms, idle_ms) = (limit.as_millis() - 1000, (limit - IDLE_MARGIN).as_millis());
        let script = format!(
            "begin isolation level read committed; set local statement_timeout = {statement_ms}; \
             set local idle_in_transaction_session_timeout = {idle_ms}; set local tcp_user_timeout = {idle_ms}; \
             set local jit = off; {first}"
        );
        let rows = sqlx::raw_sql(AssertSqlSafe(script)).fetch_all(&mut db).await?;
        Ok((Transaction { pool: self, db, _slot: slot }, rows))
    }

    /// A whole transaction in one round trip. Values go into `sql` through [`literal`] and [`array`].
    pub async fn script(&self, limit: Duration, sql: &str) -> Result<Vec<PgRow>> {
        self.timed(limit, async {
            let (transaction, rows) = self.begin(limit, &format!("{sql}; commit")).await?;
            self.put_back(transaction.db);
            Ok(rows)
        })
        .await
    }

    /// A transaction of one statement with parameters, after the `settings`.
    pub async fn fetch(&self, settings: &str, query: Query<'_, Postgres, PgArguments>) -> Result<Vec<PgRow>> {
        self.timed(USUAL_LIMIT, async {
            let (mut transaction, _) = self.begin(USUAL_LIMIT, settings).await?;
            let rows = query.persistent(false).fetch_all(&mut transaction.db).await?;
            transaction.commit().await?;
            Ok(rows)
        })
        .await
    }

    async fn connect(&self, node: Node) -> Result<PgConnection> {
        // PgBouncer refuses extra_float_digits.
        let mut options = PgConnectOptions::from_url(&node.url)?.extra_float_digits(None).disable_statement_logging();
        if options.get_application_name().is_none() {
            options = options.application_name("postbox");
        }
        if let Some(password) = &node.password {
            options = options.password(password);
        }
        // libpq verifies the CA once it is given one. sqlx would ignore it.
        if node.names_ca() && matches!(options.get_ssl_mode(), PgSslMode::Prefer | PgSslMode::Require) {
            options = options.ssl_mode(PgSslMode::VerifyCa);
        }
        if let Some(tls) = &self.endpoint.tls {
            options = options.ssl_mode(PgSslMode::VerifyFull);
            if let Some(ca_file) = &tls.ca_file {
                options = options.ssl_root_cert(ca_file);
            }
            if let Some((cert_file, key_file)) = &tls.client_files {
                options = options.ssl_client_cert(cert_file).ssl_client_key(key_file);
            }
        }
        let mut db = options.connect().await?;
        let facts = "select current_setting('transaction_read_only')::bool, current_setting('server_encoding'), \
                     current_setting('server_version_num')::int";
        let facts = sqlx::raw_sql(facts).fetch_all(&mut db).await?;
        let facts = only(&facts)?;
        match (facts.try_get(0)?, facts.try_get::<&str, _>(1)?, facts.try_get::<i32, _>(2)?) {
            (_, _, ..140_000) => Err(Error::NeedsOperator("postbox needs PostgreSQL 14 or later".into())),
            (true, _, _) => Err(Error::Unavailable("it is read-only".into())),
            (_, "UTF8", _) => Ok(db),
            (_, other, _) => Err(Error::NeedsOperator(format!("its encoding is {other}, and postbox needs UTF8"))),
        }
    }
}

impl Transaction<'_> {
    /// The server answers COMMIT without an error even after a failed statement, so no caller may ignore one.
    pub async fn commit(mut self) -> Result<()> {
        sqlx::raw_sql("commit").execute(&mut self.db).await?;
        self.pool.put_back(self.db);
        Ok(())
    }
}

pub fn query<'a>(sql: &'static str) -> Query<'a, Postgres, PgArguments> {
    sqlx::query(sql).persistent(false)
}

pub fn only(rows: &[PgRow]) -> Result<&PgRow> {
    rows.last().ok_or_else(|| Error::Unavailable("the database has lost a row that postbox needs".into()))
}

pub fn literal(value: impl ToString) -> String {
    format!("E'{}'", value.to_string().replace('\\', "\\\\").replace('\'', "''"))
}

pub fn array(items: impl IntoIterator<Item: ToString>, kind: &str) -> String {
    format!("array[{}]::{kind}[]", items.into_iter().map(literal).collect::<Vec<_>>().join(","))
}

/// Classes the server's refusal by its SQLSTATE.
pub fn classify(code: &str, message: String) -> Error {
    match code.get(..2) {
        _ if code == "PB001" => Error::Superseded(message),
        // Connections, read-only, deadlocks, resources, locks, shutdowns and timeouts, I/O.
        Some("08" | "25" | "40" | "53" | "55" | "57" | "58") => Error::Unavailable(message),
        _ => Error::NeedsOperator(message),
    }
}
