//! One connection to any of the databases. `postbox.NAME` in a statement becomes `postbox_NAME` where it has to, and
//! every value comes back as the text or the bytes that a client would print.

use super::until;
use sqlx::{
    AssertSqlSafe, Column as _, Connection as _, MySqlConnection, PgConnection, Row as _, SqliteConnection, TypeInfo,
    postgres::PgConnectOptions, sqlite::SqliteConnectOptions,
};
use tokio::sync::Mutex;

/// `Mysql` is also MariaDB.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Engine {
    Postgres,
    Mysql,
    Sqlite,
}

enum Connection {
    Postgres(PgConnection),
    Mysql(MySqlConnection),
    Sqlite(SqliteConnection),
}

pub struct Db {
    pub url: String,
    pub engine: Engine,
    connection: Mutex<Connection>,
}

#[derive(Debug, Clone)]
pub struct Row(Vec<(String, Option<Vec<u8>>)>);

pub trait Column: Sized {
    fn read(cell: Option<&[u8]>) -> Self;
}

macro_rules! parsed_columns {
    ($($kind:ty),+) => {$(
        impl Column for $kind {
            fn read(cell: Option<&[u8]>) -> Self {
                let text = str::from_utf8(cell.expect("the value is null")).unwrap();
                text.parse().unwrap_or_else(|_| panic!("{text:?} is no {}", stringify!($kind)))
            }
        }
    )+};
}
parsed_columns!(i32, i64, usize, f64, String, serde_json::Value);

impl Column for bool {
    fn read(cell: Option<&[u8]>) -> Self {
        matches!(cell, Some(b"t" | b"1"))
    }
}

impl Column for Vec<u8> {
    fn read(cell: Option<&[u8]>) -> Self {
        cell.expect("the value is null").into()
    }
}

impl<T: Column> Column for Option<T> {
    fn read(cell: Option<&[u8]>) -> Self {
        cell.map(|_| T::read(cell))
    }
}

impl Row {
    pub fn get<T: Column>(&self, column: usize) -> T {
        T::read(self.0[column].1.as_deref())
    }

    pub fn named<T: Column>(&self, name: &str) -> T {
        self.get(self.names().position(|column| column == name).unwrap_or_else(|| panic!("no column {name}")))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }
}

impl Engine {
    pub fn of(url: &str) -> Self {
        match url.split(':').next() {
            Some("mysql") => Self::Mysql,
            Some("sqlite") => Self::Sqlite,
            _ => Self::Postgres,
        }
    }

    /// The one for this engine, of one each for PostgreSQL, MySQL and SQLite.
    pub fn pick<T>(self, postgres: T, mysql: T, sqlite: T) -> T {
        match self {
            Self::Postgres => postgres,
            Self::Mysql => mysql,
            Self::Sqlite => sqlite,
        }
    }
}

macro_rules! fetch {
    ($db:expr, $sql:expr) => {{
        let rows = sqlx::raw_sql(AssertSqlSafe($sql)).fetch_all($db).await?;
        let rows = rows.iter().map(|row| {
            let cells = row.columns().iter().map(|column| {
                let cell = row.try_get_unchecked::<Option<&[u8]>, _>(column.ordinal()).unwrap();
                (column.name().to_owned(), cell.map(Vec::from))
            });
            Row(cells.collect())
        });
        rows.collect()
    }};
}

impl Db {
    pub async fn connect(url: &str) -> Self {
        Self::try_connect(url).await.unwrap()
    }

    pub async fn try_connect(url: &str) -> sqlx::Result<Self> {
        let engine = Engine::of(url);
        let connection = match engine {
            Engine::Postgres => {
                let options = url.parse::<PgConnectOptions>()?.extra_float_digits(None);
                Connection::Postgres(PgConnection::connect_with(&options).await?)
            }
            Engine::Mysql => Connection::Mysql(MySqlConnection::connect(url).await?),
            Engine::Sqlite => {
                let options =
                    url.parse::<SqliteConnectOptions>()?.create_if_missing(true).busy_timeout(super::PATIENCE);
                Connection::Sqlite(SqliteConnection::connect_with(&options).await?)
            }
        };
        Ok(Self { url: url.into(), engine, connection: Mutex::new(connection) })
    }

    pub async fn attempt(&self, sql: &str) -> sqlx::Result<Vec<Row>> {
        let flat = || sql.replace("postbox.", "postbox_").replace("select from", "select 1 from");
        Ok(match &mut *self.connection.lock().await {
            Connection::Postgres(db) => {
                let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(db).await?;
                let cell = |row: &sqlx::postgres::PgRow, column: usize| match row.column(column).type_info().name() {
                    "BYTEA" => row.get(column),
                    _ => row.get_unchecked::<Option<String>, _>(column).map(Vec::from),
                };
                let named = |row: &sqlx::postgres::PgRow, n: usize| (row.column(n).name().to_owned(), cell(row, n));
                rows.iter().map(|row| Row((0..row.len()).map(|n| named(row, n)).collect())).collect()
            }
            Connection::Mysql(db) => fetch!(db, flat()),
            Connection::Sqlite(db) => fetch!(db, flat()),
        })
    }

    pub async fn run(&self, sql: &str) -> Vec<Row> {
        self.attempt(sql).await.unwrap_or_else(|error| panic!("{sql:.2000}: {error}"))
    }

    /// Asserts that it fails with this phrase.
    pub async fn refuses(&self, sql: &str, phrase: &str) {
        let error = self.attempt(sql).await.err().unwrap_or_else(|| panic!("{sql} did not fail")).to_string();
        assert!(error.contains(phrase), "{sql}: no {phrase:?} in {error:?}");
    }

    pub async fn column<T: Column>(&self, sql: &str) -> Vec<T> {
        self.run(sql).await.iter().map(|row| row.get(0)).collect()
    }

    pub async fn value<T: Column>(&self, sql: &str) -> T {
        self.column(sql).await.pop().unwrap_or_else(|| panic!("{sql} returned no row"))
    }

    /// The last row's values.
    pub async fn row<T: Column>(&self, sql: &str) -> Vec<T> {
        let row = self.run(sql).await.pop().unwrap_or_else(|| panic!("{sql} returned no row"));
        (0..row.0.len()).map(|column| row.get(column)).collect()
    }

    /// The rows of a table or view, with an optional `where`.
    pub async fn count(&self, from: &str) -> i64 {
        self.value(&format!("select count(*) from {from}")).await
    }

    pub async fn until(&self, condition: &str) {
        let sql = format!("select ({condition}) is true");
        until(condition, async || self.value(&sql).await).await;
    }

    pub fn quote(&self, text: &str) -> String {
        let text = text.replace('\'', "''");
        format!("'{}'", if self.engine == Engine::Mysql { text.replace('\\', "\\\\") } else { text })
    }

    pub fn bytes(&self, bytes: &[u8]) -> String {
        let hex = hex::encode(bytes);
        if self.engine == Engine::Postgres { format!("'\\x{hex}'") } else { format!("x'{hex}'") }
    }

    /// The type of a key that numbers a table's rows.
    pub fn serial(&self) -> &'static str {
        self.engine.pick("bigserial primary key", "bigint auto_increment primary key", "integer primary key")
    }

    /// A time column as Unix seconds.
    pub fn seconds(&self, column: &str) -> String {
        let call = self.engine.pick("date_part('epoch', X)", "unix_timestamp(X)", "unixepoch(X, 'subsec')");
        call.replace('X', column)
    }
}
