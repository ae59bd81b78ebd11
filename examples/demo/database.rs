//! One connection to any of the databases, so that the rest of the demo is written once.

use anyhow::{Result, anyhow};
use serde_json::Value;
use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection, Row, SqliteConnection, query, raw_sql};
use std::path::Path;

pub enum Database {
    Postgres(PgConnection),
    Mysql(MySqlConnection),
    Sqlite(SqliteConnection),
}

/// The same code, compiled for each driver.
macro_rules! on_any {
    ($database:expr, $connection:ident => $code:expr) => {
        match $database {
            Database::Postgres($connection) => $code,
            Database::Mysql($connection) => $code,
            Database::Sqlite($connection) => $code,
        }
    };
}

impl Database {
    /// Returns the URL of a new database: on the server, or for SQLite in the directory.
    pub async fn create(server: &str, name: &str, directory: &Path) -> Result<String> {
        if server.starts_with("sqlite:") {
            let file = url::Url::from_file_path(directory.join(format!("{name}.db")));
            return Ok(format!("sqlite://{}?mode=rwc", file.map_err(|()| anyhow!("TMPDIR is not absolute"))?.path()));
        }
        Self::connect(server).await?.script(&format!("create database {name}")).await?;
        Ok(url::Url::parse(server)?.join(name)?.into())
    }

    pub async fn connect(url: &str) -> Result<Self> {
        Ok(match url.split(':').next() {
            Some("postgres") => Self::Postgres(PgConnection::connect(url).await?),
            Some("mysql") => Self::Mysql(MySqlConnection::connect(url).await?),
            _ => Self::Sqlite(SqliteConnection::connect(url).await?), // sqlx turns on foreign keys, which postbox needs
        })
    }

    /// Of the spellings for PostgreSQL, MySQL and SQLite, this database's.
    pub fn pick<'a>(&self, [postgres, mysql, sqlite]: [&'a str; 3]) -> &'a str {
        match self {
            Self::Postgres(_) => postgres,
            Self::Mysql(_) => mysql,
            Self::Sqlite(_) => sqlite,
        }
    }

    pub async fn script(&mut self, sql: &str) -> Result<()> {
        Ok(on_any!(self, db => raw_sql(AssertSqlSafe(sql)).execute(db).await.map(drop))?)
    }

    /// Binds a string or a whole number to each `?`.
    pub async fn run(&mut self, sql: &str, values: &[Value]) -> Result<()> {
        self.read(sql, values, []).await.map(drop)
    }

    /// Also returns these columns of each row, as text. NULL is "".
    pub async fn read<const N: usize>(
        &mut self,
        sql: &str,
        values: &[Value],
        columns: [&str; N],
    ) -> Result<Vec<[String; N]>> {
        let sql = match self {
            Self::Postgres(_) => {
                (1..=values.len()).fold(sql.to_owned(), |sql, n| sql.replacen('?', &format!("${n}"), 1))
            }
            _ => sql.replace("postbox.", "postbox_"),
        };
        on_any!(self, db => {
            let statement = values.iter().fold(query(AssertSqlSafe(sql)), |statement, value| match value.as_i64() {
                Some(number) => statement.bind(number),
                None => statement.bind(value.as_str()),
            });
            let rows = statement.fetch_all(db).await.map_err(plainly)?;
            Ok(rows.iter().map(|row| columns.map(|name| {
                let number = row.try_get(name).or_else(|_| row.try_get(name).map(|n: Option<i32>| n.map(i64::from)));
                let text = number.map(|n| n.map(|n| n.to_string())).or_else(|_| row.try_get_unchecked(name));
                text.expect("the column is a number or text").unwrap_or_default()
            })).collect())
        })
    }
}

/// The database's own words, without the driver's.
fn plainly(error: sqlx::Error) -> anyhow::Error {
    error.as_database_error().map(|refusal| anyhow!("{}", refusal.message())).unwrap_or_else(|| error.into())
}
