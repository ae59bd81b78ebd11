//! Installing and upgrading the schema. The version table and the lock are postbox's own, so an application's sqlx
//! migrations never meet them.

use super::pool::{Pool, USUAL_LIMIT, only};
use crate::error::{Error, Result};
use sqlx::{AssertSqlSafe, PgConnection, Row};
use std::time::Duration;

const MIGRATE_LIMIT: Duration = Duration::from_secs(120);
const LOCK: &str = "select pg_advisory_xact_lock(1885500000, 0);";

struct Migration {
    /// The oldest schema version whose binary still works after it.
    compatible_from: usize,
    sql: &'static str,
}

macro_rules! files {
    ($directory:literal: $($name:literal),+) => {
        concat!($(include_str!(concat!("../../../migrations/postgres/", $directory, "/", $name, ".sql")), "\n"),+)
    };
}

/// Version 1 comes first. A released migration is never edited.
const MIGRATIONS: [Migration; 1] = [Migration {
    compatible_from: 1,
    sql: files!("0001": "00_schema", "01_tables", "02_claim", "03_attempts", "04_send", "05_intake", "06_upkeep",
        "07_relay", "08_operator", "09_views", "10_settings"),
}];

pub const VERSION: usize = MIGRATIONS.len();

#[derive(Clone, Copy)]
pub enum Grant {
    /// May claim and send.
    Application,
    /// May run the sidecar and the operator's commands, but not migrate.
    Sidecar,
}

/// What `migrate` runs on a schema at version `from`, as one transaction for a DBA to run.
pub fn script(from: usize, grants: &[(String, Grant)]) -> String {
    let grants: String = grants.iter().map(|(role, grant)| grant_sql(role, *grant)).collect();
    format!("begin;\n{LOCK}\n{}{grants}commit;\n", steps(from))
}

fn steps(from: usize) -> String {
    let step = |(index, migration): (usize, &Migration)| {
        format!(
            "{}insert into postbox.migrations values ({}, {});\n",
            migration.sql,
            index + 1,
            migration.compatible_from
        )
    };
    MIGRATIONS.iter().enumerate().skip(from).map(step).collect()
}

fn grant_sql(role: &str, grant: Grant) -> String {
    let sends = ["text", "json", "jsonb"].map(|payload| {
        format!("postbox.send(text, {payload}, text, text, text, text, text, anycompatible, text, text, timestamptz)")
    });
    let privileges: &[&str] = match grant {
        Grant::Application => &[
            "select on postbox.outboxes",
            "select, insert on postbox.outbox",
            "execute on function postbox.claim, postbox.complete, postbox.complete_all",
            "execute on function postbox.fail, postbox.reject, postbox.defer",
            "execute on function postbox.take, postbox.pass_keys, postbox.report",
            &format!("execute on function postbox.send_bytes, {}", sends.join(", ")),
        ],
        Grant::Sidecar => &[
            "select, insert, update, delete on all tables in schema postbox",
            "select, usage on all sequences in schema postbox",
            "execute on all functions in schema postbox",
        ],
    };
    let role = role.replace('"', "\"\"");
    ["usage on schema postbox"]
        .iter()
        .chain(privileges)
        .map(|privilege| format!("grant {privilege} to \"{role}\";\n"))
        .collect()
}

pub async fn grant(pool: &Pool, role: &str, grant: Grant) -> Result<()> {
    pool.script(USUAL_LIMIT, &format!("{LOCK} {}", grant_sql(role, grant))).await.map(drop)
}

/// 0 if there is no schema. An error if it is too new for this binary.
pub async fn version(db: &mut PgConnection) -> Result<usize> {
    // A catalog scan, because a name lookup may answer from a cache that predates the wait for the lock.
    let exists = "select from pg_tables where schemaname = 'postbox' and tablename = 'migrations'";
    if sqlx::raw_sql(exists).fetch_all(&mut *db).await?.is_empty() {
        return Ok(0);
    }
    let rows = sqlx::raw_sql("select max(version), max(compatible_from) from postbox.migrations").fetch_all(db).await?;
    let (version, compatible_from): (i32, i32) = (only(&rows)?.try_get(0)?, only(&rows)?.try_get(1)?);
    if compatible_from as usize > VERSION {
        return Err(Error::NeedsOperator(format!(
            "the schema is at version {version}, which needs a newer postbox than this"
        )));
    }
    Ok(version as usize)
}

pub fn outdated(version: usize) -> Error {
    let state = if version == 0 { "is not installed".into() } else { format!("is at version {version} of {VERSION}") };
    Error::NeedsOperator(format!("the postbox schema {state}: run `postbox migrate`"))
}

pub async fn prepare(pool: &Pool, migrate: bool) -> Result<bool> {
    let found = pool.timed(USUAL_LIMIT, async {
        let (mut transaction, _) = pool.begin(USUAL_LIMIT, "").await?;
        let found = version(&mut transaction.db).await?;
        transaction.commit().await.map(|()| found)
    });
    match found.await? {
        VERSION.. => return Ok(false),
        found if !migrate => return Err(outdated(found)),
        _ => {}
    }
    let migrated = pool.timed(MIGRATE_LIMIT, async {
        let (mut transaction, _) = pool.begin(MIGRATE_LIMIT, LOCK).await?;
        let found = version(&mut transaction.db).await?;
        sqlx::raw_sql(AssertSqlSafe(steps(found))).execute(&mut transaction.db).await?;
        transaction.commit().await.map(|()| found < VERSION)
    });
    migrated.await.map_err(|error| error.context("cannot install the schema"))
}
