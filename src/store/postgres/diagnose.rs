//! What `postbox check` has to say about the database.

use super::{
    pool::{Pool, only},
    schema,
};
use crate::{
    error::Result,
    store::{
        connections::USUAL_LIMIT,
        records::{Finding, Severity},
        schema::{VERSION, finding as schema_finding, grant_advice},
    },
};
use sqlx::{PgConnection, Row};

const SUBJECT: &str = "database";

const FACTS: &str = "
    select current_setting('server_version') as version, current_user::text as role,
           current_setting('fsync')::bool as fsync, current_setting('full_page_writes')::bool as full_page_writes,
           current_setting('synchronous_commit') as synchronous_commit,
           current_setting('autovacuum')::bool as autovacuum,
           current_setting('synchronous_standby_names') = ''
             and exists (select from pg_stat_replication) as async_standby,
           pg_has_role('pg_read_all_stats', 'usage') as sees_all,
           coalesce((select has_schema_privilege(oid, 'create') from pg_namespace where nspname = 'postbox'),
                    has_database_privilege(current_database(), 'create')) as may_create,
           (select h.who from (
              select format('session %s (%s) has had a transaction open for %s', pid,
                            coalesce(nullif(application_name, ''), usename), date_trunc('second', now() - xact_start))
              from pg_stat_activity
              where xact_start < now() - interval '1 minute' and backend_type = 'client backend'
                and (backend_xid is not null or backend_xmin is not null and datname = current_database())
              union all
              select format('the prepared transaction %L has been open since %s', gid, prepared) from pg_prepared_xacts
              where prepared < now() - interval '1 minute'
              union all
              select format('the replication slot %s is %s transactions behind', slot_name, age(xmin))
              from pg_replication_slots where age(xmin) > 1000000) h (who) limit 1) as holder";

const MISSING_RIGHTS: &str = "
    select c.relname::text from pg_class c, unnest(array['select', 'insert', 'update', 'delete']) p
    where c.relnamespace = 'postbox'::regnamespace and c.relkind = 'r' and not has_table_privilege(c.oid, p)
    union
    select p.proname::text from pg_proc p
    where p.pronamespace = 'postbox'::regnamespace and not has_function_privilege(p.oid, 'execute')";

const ROLES_THAT_CANNOT_CLAIM: &str = "
    select string_agg(r.rolname, ', ' order by r.rolname) from pg_roles r
    where r.oid in (select a.usesysid from pg_stat_activity a where a.datname = current_database())
      and not has_function_privilege(r.oid, 'postbox.claim(text, bigint)', 'execute')";

pub async fn findings(pool: &Pool, may_migrate: bool) -> Result<Vec<Finding>> {
    let (mut transaction, rows) = pool.begin(USUAL_LIMIT, FACTS).await?;
    let facts = only(&rows)?;
    let (flag, text) = (|name: &str| facts.try_get::<bool, _>(name), |name: &str| facts.try_get::<String, _>(name));
    let mut found =
        vec![Severity::Ok.finding(SUBJECT, format!("PostgreSQL {}, as {}", text("version")?, text("role")?))];
    let mut add = |severity: Severity, message: &str| found.push(severity.finding(SUBJECT, message));

    if !flag("fsync")? {
        add(Severity::Error, "fsync is off, so a power cut loses messages that were acked: set fsync = on");
    }
    if !flag("full_page_writes")? {
        add(Severity::Warning, "full_page_writes is off: unless the storage never tears a page, set it to on");
    }
    if text("synchronous_commit")? == "off" {
        add(
            Severity::Warning,
            "synchronous_commit is off. postbox raises it for its own commits, so nothing is lost or doubled, but a \
             crash undoes the application's last transactions, and their messages are handled again",
        );
    }
    if flag("async_standby")? {
        add(
            Severity::Warning,
            "replication is asynchronous, so a failover can lose messages that were acked: set \
             synchronous_standby_names",
        );
    }
    if !flag("autovacuum")? {
        add(Severity::Error, "autovacuum is off, so postbox's tables grow without end: set autovacuum = on");
    }
    match facts.try_get::<Option<String>, _>("holder")? {
        Some(holder) => {
            add(Severity::Warning, &format!("{holder}, which holds back vacuum: end it, or tables grow meanwhile"))
        }
        None if flag("sees_all")? => {}
        None => add(
            Severity::Unknown,
            "other roles' long transactions are hidden from this one: grant it pg_read_all_stats to check",
        ),
    }

    let (role, version) = (text("role")?, schema::version(&mut transaction.db).await);
    found.push(schema_finding(&version, may_migrate && flag("may_create")?, &role));
    if let Ok(VERSION..) = version {
        found.extend(rights(&mut transaction.db, &role).await?);
    }
    Ok(found)
}

async fn rights(db: &mut PgConnection, role: &str) -> Result<Option<Finding>> {
    if let Some(missing) = sqlx::raw_sql(MISSING_RIGHTS).fetch_all(&mut *db).await?.first() {
        let message =
            format!("this role lacks rights on postbox.{}: {}", missing.try_get::<&str, _>(0)?, grant_advice(role));
        return Ok(Some(Severity::Error.finding(SUBJECT, message)));
    }
    let roles: Option<String> = only(&sqlx::raw_sql(ROLES_THAT_CANNOT_CLAIM).fetch_all(db).await?)?.try_get(0)?;
    Ok(roles.map(|roles| {
        let advice = "if the application uses one, run `postbox migrate --grant ROLE`";
        Severity::Unknown.finding(SUBJECT, format!("these connected roles cannot claim or send: {roles}; {advice}"))
    }))
}
