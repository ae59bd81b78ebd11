//! Installing and upgrading the schema. The version table and the lock are postbox's own, so an application's sqlx
//! migrations never meet them.

use super::pool::{Pool, only};
use crate::{
    error::Result,
    store::{
        connections::{MIGRATE_LIMIT, USUAL_LIMIT},
        schema::{self, Grant, VERSION, files},
    },
};
use sqlx::{AssertSqlSafe, PgConnection, Row};

const LOCK: &str = "select pg_advisory_xact_lock(1885500000, 0);";

const MIGRATIONS: [&str; VERSION] = [files!("postgres/0001": "00_schema", "01_tables", "02_claim", "03_attempts",
    "04_send", "05_intake", "06_upkeep", "07_relay", "08_operator", "09_views", "10_settings")];

/// One transaction.
pub fn script(from: usize, grants: &[(String, Grant)]) -> String {
    let grants: String = grants.iter().map(|(role, grant)| grant_sql(role, *grant)).collect();
    format!("begin;\n{LOCK}\n{}{grants}commit;\n", steps(from))
}

fn steps(from: usize) -> String {
    schema::steps(MIGRATIONS, "postbox.migrations", from)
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
    schema::usable(version as usize, compatible_from as usize)
}

pub async fn prepare(pool: &Pool, migrate: bool) -> Result<Vec<&'static str>> {
    let found = pool.timed(USUAL_LIMIT, async {
        let (mut transaction, _) = pool.begin(USUAL_LIMIT, "").await?;
        let found = version(&mut transaction.db).await?;
        transaction.commit().await.map(|()| found)
    });
    match found.await? {
        VERSION.. => return Ok(Vec::new()),
        found if !migrate => return Err(schema::outdated(found)),
        _ => {}
    }
    let migrated = pool.timed(MIGRATE_LIMIT, async {
        let (mut transaction, _) = pool.begin(MIGRATE_LIMIT, LOCK).await?;
        let found = version(&mut transaction.db).await?;
        sqlx::raw_sql(AssertSqlSafe(steps(found))).execute(&mut transaction.db).await?;
        transaction.commit().await.map(|()| (found < VERSION).then_some(schema::INSTALLED).into_iter().collect())
    });
    migrated.await.map_err(|error| error.context("cannot install the schema"))
}
