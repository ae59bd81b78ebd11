//! Installing and upgrading the schema, and granting rights on it.

use super::{
    mysql::SQL_MODE,
    session::{Pool, Session},
    sql::{Dialect, sql},
};
use crate::{
    error::{Error, Result},
    store::{
        connections::{MIGRATE_LIMIT, USUAL_LIMIT},
        schema::{self, Grant, VERSION, files},
    },
};

const MYSQL: [&str; VERSION] = [files!("mysql/0001": "01_tables", "02_claim", "03_attempts", "04_send")];
const SQLITE: [&str; VERSION] = [files!("sqlite/0001": "01_tables", "02_claim", "03_attempts", "04_send")];
const BOTH: [&str; VERSION] = [files!("portable/0001": "05_views")];

pub const WAL_SWITCH: &str = "switched the file to WAL mode, which lasts, and applies to the application too";

pub const TABLES: [&str; 17] = [
    "migrations",
    "sidecars",
    "leases",
    "inboxes",
    "schedule",
    "tallies",
    "messages",
    "unfinished",
    "vacated",
    "attempts",
    "outcomes",
    "finished",
    "quarantine",
    "quarantine_parts",
    "outboxes",
    "outbox_tallies",
    "audit",
];
const VIEWS: [&str; 7] = [
    "backlogs",
    "status",
    "inbox_messages",
    "inbox_attempts",
    "quarantined_messages",
    "outbox_messages",
    "operator_actions",
];
const VERBS: [&str; 9] = ["next", "claim", "complete", "complete_all", "fail", "reject", "defer", "send", "send_bytes"];

fn steps(dialect: Dialect, from: usize) -> String {
    let own = if dialect == Dialect::MySql { MYSQL } else { SQLITE };
    let migrations = std::array::from_fn(|index| format!("{}{}", own[index], dialect.render(BOTH[index])));
    schema::steps(migrations, "postbox_migrations", from)
}

/// For the database's own command-line client.
pub fn script(dialect: Dialect, from: usize, grants: &[(String, Grant)]) -> Result<String> {
    let grants = grants.iter().map(|(role, grant)| grant_sql(dialect, role, *grant)).collect::<Result<String>>()?;
    Ok(match dialect {
        Dialect::MySql => {
            format!("set names utf8mb4 collate utf8mb4_bin;\n{SQL_MODE};\n{}{grants}", steps(dialect, from))
        }
        Dialect::Sqlite => format!("pragma journal_mode = wal;\nbegin immediate;\n{}commit;\n", steps(dialect, from)),
    })
}

/// `role` is USER or USER@HOST.
fn grant_sql(dialect: Dialect, role: &str, grant: Grant) -> Result<String> {
    if dialect == Dialect::Sqlite {
        return Err(Error::NeedsOperator("SQLite has no roles: whoever may write the file may do everything".into()));
    }
    let (user, host) = role.rsplit_once('@').unwrap_or((role, "%"));
    let [user, host] = [user, host].map(|part| part.replace('`', "``"));
    let on = |rights: &str, names: &[&str]| -> String {
        names.iter().map(|name| format!("grant {rights} postbox_{name} to `{user}`@`{host}`;\n")).collect()
    };
    Ok(match grant {
        Grant::Application => on("execute on procedure", &VERBS) + &on("select, insert on", &["outbox"]),
        Grant::Sidecar => {
            on("select, insert, update, delete on", &[&TABLES[..], &["outbox"]].concat()) + &on("select on", &VIEWS)
        }
    })
}

pub async fn grant(pool: &Pool, role: &str, grant: Grant) -> Result<()> {
    let (script, mut session) = (grant_sql(pool.dialect, role, grant)?, pool.read().await?);
    session.script(script).await.map(|()| session.release())
}

/// 0 if there is no schema, or only part of the first.
pub async fn version(session: &mut Session<'_>) -> Result<usize> {
    let found = session.attempt(sql!("select max(version), max(compatible_from) from postbox_migrations")).await;
    let is_missing = |error: &dyn sqlx::error::DatabaseError| {
        error.code().as_deref() == Some("42S02") || error.message().starts_with("no such table")
    };
    match found {
        Err(sqlx::Error::Database(error)) if is_missing(&*error) => Ok(0),
        found => found?.rows.pop().map_or(Ok(0), |row| schema::usable(row.int(0)? as usize, row.int(1)? as usize)),
    }
}

pub async fn lacks_wal(session: &mut Session<'_>) -> Result<bool> {
    Ok(session.dialect() == Dialect::Sqlite && session.row(sql!("pragma journal_mode")).await?.text(0)? != "wal")
}

pub async fn prepare(pool: &Pool, migrate: bool) -> Result<Vec<&'static str>> {
    let found = pool.timed(USUAL_LIMIT, async {
        let mut session = pool.read().await?;
        let found = (version(&mut session).await?, lacks_wal(&mut session).await?);
        session.release();
        Ok(found)
    });
    match found.await? {
        (VERSION.., false) => Ok(Vec::new()),
        (VERSION.., true) if !migrate => {
            Err(Error::NeedsOperator("the file is not in WAL mode: run `postbox migrate`".into()))
        }
        (found, _) if !migrate => Err(schema::outdated(found)),
        _ => {
            let changes = match pool.dialect {
                Dialect::MySql => pool.timed(MIGRATE_LIMIT, migrate_mysql(pool)).await,
                Dialect::Sqlite => pool.timed(MIGRATE_LIMIT, migrate_sqlite(pool)).await,
            };
            changes.map_err(|error| error.context("cannot install the schema"))
        }
    }
}

/// The lock ends with the connection, which is not used again.
async fn migrate_mysql(pool: &Pool) -> Result<Vec<&'static str>> {
    let mut session = pool.read().await?;
    session.run(sql!("set session wait_timeout = 30")).await?;
    if !session.row(sql!("select get_lock(left('postbox ' || database(), 64), 100)")).await?.flag(0)? {
        return Err(Error::Unavailable("another sidecar is taking long over it".into()));
    }
    let found = version(&mut session).await?;
    if found >= VERSION {
        return Ok(Vec::new());
    }
    // `delimiter` is a command of the client. The server finds the end of a procedure by itself.
    let script = steps(Dialect::MySql, found).replace("delimiter //\n", "").replace("delimiter ;\n", "");
    session.script(script.replace(" //\n", ";\n")).await?;
    Ok(vec![schema::INSTALLED])
}

async fn migrate_sqlite(pool: &Pool) -> Result<Vec<&'static str>> {
    let (mut changes, mut session) = (Vec::new(), pool.read().await?);
    if lacks_wal(&mut session).await? {
        if session.row(sql!("pragma journal_mode = wal")).await?.text(0)? != "wal" {
            return Err(Error::NeedsOperator("this file system does not allow SQLite's WAL mode".into()));
        }
        changes.push(WAL_SWITCH);
    }
    session.release();
    let mut session = pool.write(MIGRATE_LIMIT).await?;
    let found = version(&mut session).await?;
    if found < VERSION {
        session.script(steps(Dialect::Sqlite, found)).await?;
        changes.push(schema::INSTALLED);
    }
    session.commit().await.map(|()| changes)
}
