//! The statements that list, count and group messages.

use super::{
    changes::state_in,
    sql::{Row, Sql, sql},
};
use crate::{
    error::Result,
    store::records::{Entry, Filter, Side},
};

/// Where a side's entries are. Its own row is `m`, and the other fields are SQL.
struct Source {
    from: String,
    id: &'static str,
    name: &'static str,
    state: &'static str,
    created_at: &'static str,
    reason: &'static str,
    /// Source, revision, attempts, detail, copies and due time.
    rest: &'static str,
}

fn source(side: Side, filter: &Filter) -> Source {
    let by_id = |index| if filter.message_id.is_some() && filter.id.is_none() { index } else { "primary" };
    match side {
        Side::Inbox => {
            let (messages, inboxes) = ("postbox_messages m", "[then join] postbox_inboxes i on i.id = m.inbox_id");
            let (id, from) = match by_id("postbox_identity") {
                "primary" if !filter.states.is_empty() => (
                    "u.id",
                    format!("postbox_unfinished u [index primary] [then join] {messages} on m.id = u.id {inboxes}"),
                ),
                index => (
                    "m.id",
                    format!("{messages} [index {index}] {inboxes} left join postbox_unfinished u on u.id = m.id"),
                ),
            };
            Source {
                from,
                id,
                name: "i.name",
                state: "coalesce(u.state, case when m.discarded then 'discarded' else 'done' end)",
                created_at: "m.received_at",
                reason: "case when u.state = 'waiting' then (
                           select coalesce(a.error, 'rolled back without a call to fail') from postbox_attempts a
                           where a.id = u.id order by a.n desc limit 1) else u.error end",
                rest: "m.source, m.revision,
                    coalesce(u.attempts, (select count(*) from postbox_attempts a where a.id = m.id)),
                       null, null, case when u.state = 'waiting' then u.due_at end",
            }
        }
        Side::Outbox => Source {
            from: "postbox_outbox m [index primary]".into(),
            id: "m.id",
            name: "m.outbox",
            state: "m.state",
            created_at: "m.created_at",
            reason: "m.error",
            rest: "null, null, m.attempts, null, null, case when m.state = 'waiting' then m.due_at end",
        },
        Side::Quarantine => Source {
            from: format!(
                "postbox_quarantine m [index {}] [then join] postbox_inboxes i on i.id = m.inbox_id",
                by_id("postbox_quarantine_message_id")
            ),
            id: "m.id",
            name: "i.name",
            state: "'quarantined'",
            created_at: "m.received_at",
            reason: "m.reason",
            rest: "m.source, m.revision, null, m.detail, m.copies, null",
        },
    }
}

/// Errors that differ only in their numbers, or after their first line, form one group.
fn group_of(error: &str) -> String {
    let line = format!("substr(substr({error}, 1, instr({error} || '\n', '\n') - 1), 1, 160)");
    ('0'..='9').fold(line, |sql, digit| format!("replace({sql}, '{digit}', '#')"))
}

fn matching<'a>(side: Side, source: &Source, filter: &'a Filter) -> Sql<'a> {
    let Source { from, id, name, state, created_at, reason, .. } = source;
    let (group, words) = match side {
        Side::Quarantine => (reason.to_string(), format!("{reason} || ' ' || m.detail")),
        _ => (group_of(reason), reason.to_string()),
    };
    // The plain column is tested before the join.
    let states = state_in(if *id == "u.id" { "u.state" } else { state }, filter.states);
    let equal = |column: &str, value: &'a Option<String>| value.as_deref().map(|value| sql!("{column} = ?", value));
    let ms = |seconds: f64| (seconds * 1000.0) as i64;
    let conditions = [
        Some(sql!("from {from} where 1 = 1")),
        (!filter.states.is_empty()).then(|| sql!("{states}")),
        filter.id.map(|wanted| sql!("{id} = {wanted}")),
        equal(name, &filter.name),
        // An outbox's columns are text, which MySQL compares without its trailing spaces.
        equal(if side == Side::Outbox { "[exact m.message_id]" } else { "m.message_id" }, &filter.message_id),
        equal("[exact m.tenant]", &filter.tenant),
        equal("[exact m.ordering_key]", &filter.key),
        equal(&group, &filter.group),
        filter.reason.as_deref().map(|part| sql!("instr(lower({words}), lower([text ?])) > 0", part)),
        filter.older_than_seconds.map(ms).map(|age| sql!("{created_at} < [now] - {age}")),
        filter.newer_than_seconds.map(ms).map(|age| sql!("{created_at} > [now] - {age}")),
    ];
    Sql::joined(conditions.into_iter().flatten(), " and ")
}

pub fn page(side: Side, filter: &Filter, after: i64, limit: usize) -> Sql<'_> {
    let source @ Source { id, name, state, created_at, reason, rest, .. } = &source(side, filter);
    sql!(
        "select {id}, {name}, {state}, {created_at}, [now], {reason}, m.message_id, m.tenant, m.ordering_key,
                m.message_type, {rest} "
    )
    .and(matching(side, source, filter))
    .and(sql!(" and {id} > {after} order by {id} limit {limit}"))
}

pub fn entry(side: Side, row: &Row) -> Result<Entry> {
    let (now, due_at) = (row.int(4)?, row.optional_int(15)?);
    Ok(Entry {
        side,
        id: row.int(0)?,
        name: row.text(1)?,
        state: shown_state(row.text(2)?, due_at.is_some_and(|due_at| due_at <= now)),
        created_at: row.optional_time(3)?.unwrap_or_default(),
        age_seconds: (now - row.int(3)?) as f64 / 1000.0,
        reason: row.optional_text(5)?,
        message_id: row.given(6)?,
        tenant: row.given(7)?,
        ordering_key: row.given(8)?,
        message_type: row.given(9)?,
        source: row.given(10)?,
        revision: row.given(11)?,
        attempts: row.optional_int(12)?.map(|attempts| attempts as u32),
        detail: row.optional_text(13)?,
        copies: row.optional_int(14)?.map(|copies| copies as u64),
        due_at: row.optional_time(15)?,
    })
}

pub fn shown_state(stored: String, is_due: bool) -> String {
    if is_due || matches!(&*stored, "taken" | "claimed") { "ready".into() } else { stored }
}

pub fn count(side: Side, filter: &Filter) -> Sql<'_> {
    let source @ Source { id, .. } = &source(side, filter);
    sql!("select count(*), max({id}) ").and(matching(side, source, filter))
}

pub fn groups() -> Sql<'static> {
    let group = group_of("d.error");
    sql!(
        "select 'inbox', i.name, {group} as reason, count(*) as total, max(abs(d.due_at))
         from postbox_inboxes i [then join] postbox_unfinished d [index postbox_due]
         on d.inbox_id = i.id and d.state = 'dead' group by 2, 3
         union all
         select 'outbox', b.name, {group}, count(*), max(d.due_at)
         from postbox_outboxes b [then join] postbox_outbox d [index postbox_outbox_due]
         on d.outbox = b.name and d.state = 'dead' group by 2, 3
         union all
         select 'quarantine', i.name, q.reason, count(*), max(q.received_at)
         from postbox_quarantine q [then join] postbox_inboxes i on i.id = q.inbox_id group by 2, 3
         order by 4 desc, 2, 3 limit 200"
    )
}
