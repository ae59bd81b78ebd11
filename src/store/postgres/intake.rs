//! Registering an inbox, and storing its deliveries.

use super::pool::{Pool, Transaction, literal, only, query};
use crate::{
    config::Inbox,
    error::{Error, Result},
    failpoint,
    message::examined::{Event, Examined, Labels},
    store::{
        Batch, Batching, Committed, Origin, Outcome, Register, Registration,
        connections::{USUAL_LIMIT, limit_for},
        selectors::{self, Selectors},
    },
    text,
};
use sqlx::{Row, types::Json};

const BATCHING: Batching = Batching { messages: 2000, at_once: 2 };

pub async fn register(pool: &Pool, inbox: &Inbox, what: Register<'_>) -> Result<Registration> {
    let confirmed_by = if let Register::Confirmed { actor } = what { Some(actor) } else { None };
    let name = literal(&inbox.name);
    // The lock waits for batches under way, so that `used` is certain.
    let first = format!(
        "with made as (
           insert into postbox.inboxes (name, selectors, max_attempts, retry_seconds, dead_holds_key, claim_timeout_ms,
                                        keep_payloads, keep_ids, max_pending)
           select {name}, '{{}}', 1, '{{}}', true, 1, '0', '0', 1
           where not exists (select from postbox.inboxes where name = {name}) on conflict do nothing returning id)
         insert into postbox.tallies (inbox_id) select id from made;
         select pg_advisory_xact_lock(postbox.lock_class('intake'), id) from postbox.inboxes where name = {name};
         insert into postbox.outcomes (inbox_id, count, outcome)
         select id, 0, 'accepted' from postbox.inboxes where name = {name};
         select i.id, i.selectors_version, i.selectors,
                (select t.accepted > 0
                    or exists (select from postbox.outcomes o where o.inbox_id = i.id and o.count > 0)
                 from postbox.tallies t where t.inbox_id = i.id) as used
         from postbox.inboxes i where i.name = {name}"
    );
    pool.timed(USUAL_LIMIT, async {
        let (mut transaction, rows) = pool.begin(USUAL_LIMIT, &first).await?;
        let row = only(&rows)?;
        let (id, version, Json(stored)): (i32, i32, Json<Selectors>) =
            (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
        let registration = Registration {
            id,
            selectors_version: version,
            max_event_bytes: usize::MAX,
            batching: BATCHING,
            refusal: None,
        };
        let may_change = confirmed_by.is_some() || !row.try_get::<bool, _>("used")?;
        let (selectors, selectors_version) = match selectors::renew(&stored, version, inbox, may_change) {
            Ok(renewed) => renewed,
            Err(refusal) => {
                transaction.commit().await?;
                return Ok(Registration { refusal: Some(refusal), ..registration });
            }
        };
        if selectors != stored {
            let update = query(
                "with recorded as (
                   insert into postbox.audit (actor, action, side, name)
                   select $4, 'confirm', 'inbox', $5 where $4 is not null)
                 update postbox.inboxes set selectors = $2, selectors_version = $3 where id = $1",
            );
            let update =
                update.bind(id).bind(Json(selectors)).bind(selectors_version).bind(confirmed_by).bind(&inbox.name);
            update.execute(&mut transaction.db).await?;
        }
        if what == Register::Policy || stored.is_empty() {
            store_policy(&mut transaction, id, inbox).await?;
        }
        transaction.commit().await?;
        Ok(Registration { selectors_version, ..registration })
    })
    .await
}

async fn store_policy(transaction: &mut Transaction<'_>, id: i32, inbox: &Inbox) -> Result<()> {
    let update = query(
        "update postbox.inboxes
         set max_attempts = $2, retry_seconds = $3, dead_holds_key = $4, claim_timeout_ms = $5,
             keep_payloads = make_interval(secs => $6), keep_ids = make_interval(secs => $7), max_pending = $8
         where id = $1",
    );
    (update.bind(id).bind(inbox.retry.max_attempts as i32))
        .bind(inbox.retry.waits().map(|wait| wait.as_secs_f64()).collect::<Vec<_>>())
        .bind(inbox.dead_holds_key)
        .bind(inbox.claim_timeout.as_millis() as i32)
        .bind(inbox.keep_payloads.as_secs_f64())
        .bind(inbox.keep_ids.as_secs_f64())
        .bind(inbox.max_pending as i64)
        .execute(&mut transaction.db)
        .await?;
    Ok(())
}

pub async fn accept(pool: &Pool, batch: Batch<'_>) -> Result<Committed> {
    let limit = limit_for(batch.messages.iter().map(Examined::size).sum());
    pool.timed(limit, async {
        let (mut transaction, _) = pool.begin(limit, "").await?;
        let outcomes = insert_events(&mut transaction, &batch).await?;
        if let Origin::Quarantine { ids, actor, .. } = batch.origin {
            release(&mut transaction, &batch, ids, actor, &outcomes).await?;
        } else if outcomes.contains(&Outcome::Quarantined) {
            quarantine(&mut transaction, &batch, &outcomes, None).await?;
        }
        failpoint::reach("before_commit").await;
        transaction.commit().await?;
        Ok(Committed(outcomes))
    })
    .await
}

/// Runs even when every message is refused: the function also checks the lease, and makes the commit durable.
async fn insert_events(transaction: &mut Transaction<'_>, batch: &Batch<'_>) -> Result<Vec<Outcome>> {
    let all = batch.messages.iter().enumerate();
    let delivered: Vec<(usize, &Examined, &Event)> =
        all.filter_map(|(index, examined)| Some((index, examined, examined.verdict.as_ref().ok()?))).collect();
    // Stable, so that of two messages with one identity the earlier is stored.
    let mut sorted: Vec<_> =
        (1i32..).zip(&delivered).map(|(place, (_, examined, event))| (place, *examined, *event)).collect();
    sorted.sort_by_cached_key(|(_, examined, _)| examined.labels.identity());
    macro_rules! column {
        (|$examined:pat_param, $event:pat_param| $value:expr) => {
            sorted.iter().map(|(_, $examined, $event)| $value).collect::<Vec<_>>()
        };
    }

    let ordered = batch.inbox.is_ordered();
    let (sidecar, as_new) = match batch.origin {
        Origin::Broker { sidecar } => (ordered.then_some(sidecar), false),
        Origin::Quarantine { conflicts_as_new, .. } => (None, conflicts_as_new),
    };
    let routing_keys = column!(|examined, _| text::escaped(&examined.message.routing_key));
    let mut call = query(
        "select * from postbox.accept($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18,
                                      $19, $20, $21)",
    );
    call = (call.bind(&batch.inbox.name).bind(batch.registration.selectors_version).bind(ordered).bind(sidecar))
        .bind(selectors::fingerprint_rule(batch.inbox))
        .bind(as_new)
        .bind(sorted.iter().map(|(place, ..)| *place).collect::<Vec<_>>());
    for part in 0..4 {
        call = call.bind(column!(|examined, _| examined.labels.identity()[part]));
    }
    call = (call.bind(column!(|_, event| &event.fingerprint[..])))
        .bind(column!(|examined, _| examined.labels.ordering_key.as_deref()))
        .bind(column!(|examined, _| examined.labels.message_type.as_deref()))
        .bind(column!(|_, event| event.content_type.as_deref()))
        .bind(routing_keys.iter().map(|key| &**key).collect::<Vec<_>>())
        .bind(column!(|examined, _| examined.headers_json.as_str()))
        .bind(column!(|examined, _| examined.properties_json.as_str()))
        .bind(column!(|examined, _| &examined.message.payload[..]))
        .bind(column!(|_, event| event.body.as_deref()))
        .bind(column!(|_, event| event.form as i16));

    let mut outcomes = vec![Outcome::Quarantined; batch.messages.len()];
    delivered.iter().for_each(|(index, ..)| outcomes[*index] = Outcome::Accepted);
    for row in call.fetch_all(&mut transaction.db).await? {
        outcomes[delivered[row.try_get::<i32, _>(0)? as usize - 1].0] = match row.try_get(1)? {
            Some(true) => Outcome::Quarantined,
            Some(false) => Outcome::Duplicate,
            None => return Err(Error::Unavailable("an id was pruned while its duplicate was being stored".into())),
        };
    }
    Ok(outcomes)
}

/// With `replaced`, the entries exist already, and get today's reason and labels.
async fn quarantine(
    transaction: &mut Transaction<'_>,
    batch: &Batch<'_>,
    outcomes: &[Outcome],
    replaced: Option<&[i64]>,
) -> Result<()> {
    let refused: Vec<usize> = (0..outcomes.len()).filter(|index| outcomes[*index] == Outcome::Quarantined).collect();
    let messages: Vec<&Examined> = refused.iter().map(|index| &batch.messages[*index]).collect();
    let refusals: Vec<_> = messages.iter().map(|examined| examined.refusal()).collect();
    let mut call = query(match replaced {
        Some(_) => {
            "update postbox.quarantine q
             set (reason, detail, message_id, tenant, source, revision, ordering_key, message_type)
               = (n.reason, n.detail, n.message_id, n.tenant, n.source, n.revision, n.ordering_key, n.message_type)
             from unnest($2, $3, $4, $5, $6, $7, $8, $9, $10)
               n (reason, detail, message_id, tenant, source, revision, ordering_key, message_type, id)
             where q.id = n.id and q.inbox_id = (select id from postbox.inboxes where name = $1)"
        }
        // Ids follow the order of delivery, which a retry keeps. Rows are written in order of digest, so that
        // concurrent batches cannot deadlock.
        None => {
            "insert into postbox.quarantine as q (
               id, inbox_id, copies, reason, detail, message_id, tenant, source, revision, ordering_key, message_type,
               digest, headers, properties, exchange, routing_key, raw_properties, payload)
             overriding system value
             select distinct on (digest) id, (select i.id from postbox.inboxes i where i.name = $1) as inbox_id,
                    count(*) over (partition by digest), reason, detail, message_id, tenant,
                    source, revision, ordering_key, message_type, digest, headers, properties, exchange, routing_key,
                    raw_properties, payload
             from (select nextval('postbox.quarantine_id_seq') as id, *
                   from unnest($2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16)
                     u (reason, detail, message_id, tenant, source, revision, ordering_key, message_type, digest,
                        headers, properties, exchange, routing_key, raw_properties, payload)) n
             order by digest, id
             on conflict (inbox_id, digest) do update set copies = q.copies + excluded.copies"
        }
    });
    call = (call.bind(&batch.inbox.name))
        .bind(refusals.iter().map(|refusal| refusal.reason.name()).collect::<Vec<_>>())
        .bind(refusals.iter().map(|refusal| refusal.detail.as_str()).collect::<Vec<_>>());
    let labels: [fn(&Labels) -> &Option<String>; 6] =
        [|l| &l.message_id, |l| &l.tenant, |l| &l.source, |l| &l.revision, |l| &l.ordering_key, |l| &l.message_type];
    for label in labels {
        call = call.bind(messages.iter().map(|examined| label(&examined.labels).as_deref()).collect::<Vec<_>>());
    }
    if let Some(ids) = replaced {
        call = call.bind(refused.iter().map(|index| ids[*index]).collect::<Vec<_>>());
    } else {
        call = (call.bind(messages.iter().map(|examined| examined.quarantine_digest()).collect::<Vec<_>>()))
            .bind(messages.iter().map(|examined| examined.headers_json.as_str()).collect::<Vec<_>>())
            .bind(messages.iter().map(|examined| examined.properties_json.as_str()).collect::<Vec<_>>());
        let raw: [fn(&Examined) -> &[u8]; 4] =
            [|e| &e.message.exchange, |e| &e.message.routing_key, |e| &e.message.properties, |e| &e.message.payload];
        for part in raw {
            call = call.bind(messages.iter().map(|examined| part(examined)).collect::<Vec<_>>());
        }
    }
    call.execute(&mut transaction.db).await?;
    Ok(())
}

/// Removes the quarantine entries that have now been stored.
async fn release(
    transaction: &mut Transaction<'_>,
    batch: &Batch<'_>,
    ids: &[i64],
    actor: &str,
    outcomes: &[Outcome],
) -> Result<()> {
    let stored: Vec<usize> = (0..ids.len()).filter(|index| outcomes[*index] != Outcome::Quarantined).collect();
    let as_new = matches!(batch.origin, Origin::Quarantine { conflicts_as_new: true, .. });
    let recorded = query(
        "with gone as (delete from postbox.quarantine q where q.id = any ($1) returning q.id)
         insert into postbox.audit (actor, action, side, name, message_id, tenant)
         select $4, $5, 'quarantine', $6, s.message_id, s.tenant from unnest($1, $2, $3) s (id, message_id, tenant)
         where s.id in (select id from gone)",
    );
    let recorded = (recorded.bind(stored.iter().map(|index| ids[*index]).collect::<Vec<_>>()))
        .bind(stored.iter().map(|index| batch.messages[*index].labels.message_id.as_deref()).collect::<Vec<_>>())
        .bind(stored.iter().map(|index| batch.messages[*index].labels.tenant.as_deref()).collect::<Vec<_>>())
        .bind(actor)
        .bind(if as_new { "retry as new" } else { "retry" })
        .bind(&batch.inbox.name)
        .execute(&mut transaction.db)
        .await?;
    if recorded.rows_affected() != stored.len() as u64 {
        return Err(Error::Superseded("someone else has changed these messages meanwhile: run it again".into()));
    }
    quarantine(transaction, batch, outcomes, Some(ids)).await
}
