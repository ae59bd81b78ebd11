//! What `postbox check` has to say about MySQL, MariaDB or SQLite.

use super::{
    mysql::LAX_FLUSH,
    schema::{self, TABLES},
    session::{Pool, Session},
    sql::{Dialect, sql},
};
use crate::{
    error::Result,
    store::{
        records::{Finding, Severity},
        schema::{VERSION, finding as schema_finding, grant_advice},
    },
};

const SUBJECT: &str = "database";

pub async fn findings(pool: &Pool, may_migrate: bool) -> Result<Vec<Finding>> {
    let mut session = pool.read().await?;
    let role = session.row(sql!("select [role]")).await?.text(0)?;
    let mut found = match pool.dialect {
        Dialect::MySql => mysql(&mut session, &role).await?,
        Dialect::Sqlite => sqlite(&mut session, may_migrate).await?,
    };
    let version = schema::version(&mut session).await;
    found.push(schema_finding(&version, may_migrate, &role));
    if let (Ok(VERSION..), Dialect::MySql) = (version, pool.dialect) {
        for table in TABLES.into_iter().chain(["outbox"]) {
            if let Err(error) = session.run(sql!("delete from postbox_{table} where 1 = 0")).await {
                found.push(Severity::Error.finding(SUBJECT, format!("{error}: {}", grant_advice(&role))));
                return Ok(found);
            }
        }
        let strays = sql!(
            "select o.outbox from (select distinct outbox from postbox_outbox) o
             where o.outbox not in (select name from postbox_outboxes)"
        );
        for row in session.rows(strays).await? {
            let message = format!(
                "rows were inserted for `{}`, which is no outbox, with foreign_key_checks off: update or delete them",
                row.text(0)?
            );
            found.push(Severity::Error.finding(SUBJECT, message));
        }
    }
    Ok(found)
}

async fn mysql(session: &mut Session<'_>, role: &str) -> Result<Vec<Finding>> {
    let facts = session.row(sql!(
        "select version(), @@innodb_flush_log_at_trx_commit not in (1, 3), @@log_bin and @@sync_binlog <> 1,
                @@log_bin and @@binlog_format = 'STATEMENT', @@innodb_doublewrite in ('0', 'OFF'),
                version() like '%MariaDB%' and (@@global.sql_safe_updates or @@global.group_concat_max_len < 262144)"
    ));
    let (facts, room) = (facts.await?, session.room());
    let product = if facts.text(0)?.contains("MariaDB") { "" } else { "MySQL " };
    let mut found = vec![Severity::Ok.finding(SUBJECT, format!("{product}{}, as {role}", facts.text(0)?))];
    let risks = [
        (Severity::Error, LAX_FLUSH),
        (
            Severity::Warning,
            "sync_binlog is not 1, so a crash can lose commits from the binary log and its replicas: set it to 1",
        ),
        (Severity::Error, "binlog_format is STATEMENT, which does not allow READ COMMITTED: set it to ROW or MIXED"),
        (Severity::Warning, "innodb_doublewrite is off: unless the storage never tears a page, set it to on"),
        (
            Severity::Warning,
            "postbox's procedures fail in a session with sql_safe_updates on, or a group_concat_max_len under 256 \
             KiB: change those for the application",
        ),
    ];
    for (column, (severity, message)) in (1..).zip(risks) {
        found.extend(facts.flag(column)?.then(|| severity.finding(SUBJECT, message)));
    }
    let limit = format!("max_allowed_packet has room for messages of {room} bytes; a larger one is quarantined");
    found.push(Severity::Ok.finding(SUBJECT, limit));

    let long = sql!("select trx_mysql_thread_id from information_schema.innodb_trx where trx_started < ");
    let long = sql!("set session time_zone = 'SYSTEM'; ").and(long).and(sql!("now() - interval 1 minute limit 1"));
    found.extend(match session.ids(long).await.map(|mut sessions| sessions.pop()) {
        Ok(None) => None,
        Ok(Some(id)) => Some(Severity::Warning.finding(
            SUBJECT,
            format!(
                "session {id} has had a transaction open for over a minute, which holds back purge: end it, or \
                claims slow down"
            ),
        )),
        Err(_) => Some(Severity::Unknown.finding(
            SUBJECT,
            "long transactions are hidden \
            from this user: grant it PROCESS to check",
        )),
    });
    let replicas = "replication is asynchronous unless it is set up otherwise, \
        and a failover can then lose messages that were acked";
    let has_replicas =
        session.ids(sql!("select 1 from information_schema.processlist where command like 'Binlog Dump%' limit 1"));
    // MySQL fails to list its sessions while one of them runs a statement with bytes in it.
    found.extend(has_replicas.await.unwrap_or_default().pop().map(|_| Severity::Unknown.finding(SUBJECT, replicas)));
    Ok(found)
}

async fn sqlite(session: &mut Session<'_>, may_migrate: bool) -> Result<Vec<Finding>> {
    let version = session.row(sql!("select sqlite_version()")).await?.text(0)?;
    let mut found = vec![Severity::Ok.finding(SUBJECT, format!("SQLite {version}"))];
    // A file that it may only read opens without an error.
    session.run(sql!("begin immediate")).await?;
    let written = session.run(sql!("create table postbox_trial (n)")).await;
    session.run(sql!("rollback")).await.or_else(|error| written.clone().and(Err(error)))?;
    written?;
    if schema::lacks_wal(session).await? {
        found.push(match may_migrate {
            true => Severity::Warning.finding(
                SUBJECT,
                "`postbox run` will switch the file to WAL mode, which lasts, and applies to the application too",
            ),
            false => Severity::Error.finding(SUBJECT, "the file is not in WAL mode: run `postbox migrate`"),
        });
    }
    found.push(Severity::Unknown.finding(
        SUBJECT,
        "the application's own SQLite cannot be seen from here. Before 3.51.3 (or 3.50.7, 3.44.6) it has a rare race \
         that corrupts a WAL file that two processes write: upgrade it. Keep the file on a local disk",
    ));
    Ok(found)
}
