-- Read-only views. Their names and columns are public, except those of `backlogs` and `unfinished_messages`.

-- Counts unfinished messages without reading them. A transaction that was open for long is counted a little late.
create view postbox.backlogs as
select t.inbox_id, t.accepted + coalesce(o.accepted, 0) as accepted, t.done + coalesce(o.done, 0) as done,
       t.accepted - t.done - t.discarded + coalesce(o.accepted, 0) - coalesce(o.finished, 0) as unfinished
from postbox.tallies t, lateral (
  select sum(o.count) filter (where o.outcome = 'accepted') as accepted,
         sum(o.count) filter (where o.outcome = 'done') as done,
         sum(o.count) filter (where o.outcome in ('done', 'discarded')) as finished
  from postbox.outcomes o where o.inbox_id = t.inbox_id and o.at >= t.folded_to) o;

create view postbox.unfinished_messages as
select u.id, i.name as inbox, u.state, m.message_id, nullif(m.tenant, '') as tenant, nullif(m.source, '') as source,
       nullif(m.revision, '') as revision, m.ordering_key, m.message_type, u.attempts,
       case when u.state = 'waiting' then (
         select coalesce(a.error, 'rolled back without a call to fail') from postbox.attempts a
         where a.id = u.id order by a.n desc limit 1) else u.error end as reason,
       m.received_at, case when u.state = 'waiting' then u.due_at end as due_at, m.content_type, m.routing_key,
       m.headers::jsonb, m.properties::jsonb, m.payload,
       case when m.form > 0 then convert_from(coalesce(m.body, m.payload), 'UTF8') end as payload_text
from postbox.unfinished u join postbox.inboxes i on i.id = u.inbox_id join postbox.messages m on m.id = u.id;

-- To a reader, a waiting message whose time has come is ready.
create view postbox.inbox_messages as
select u.id, u.inbox, case when u.due_at <= now() then 'ready' else u.state end as state, u.message_id, u.tenant,
       u.source, u.revision, u.ordering_key, u.message_type, u.attempts, u.reason, u.received_at, u.due_at,
       u.content_type, u.routing_key, u.headers, u.properties, u.payload, u.payload_text
from postbox.unfinished_messages u
union all
select m.id, i.name, s.state, m.message_id, nullif(m.tenant, ''), nullif(m.source, ''), nullif(m.revision, ''),
       m.ordering_key, m.message_type, (select count(*)::int from postbox.attempts a where a.id = m.id), null,
       m.received_at, null, m.content_type, m.routing_key, m.headers::jsonb, m.properties::jsonb, m.payload,
       case when m.form > 0 then convert_from(coalesce(m.body, m.payload), 'UTF8') end
from (values ('done' collate "C", false), ('discarded', true)) s (state, discarded)
join postbox.messages m on m.discarded = s.discarded join postbox.inboxes i on i.id = m.inbox_id
where not exists (select from postbox.unfinished u where u.id = m.id);

create view postbox.inbox_attempts as
select a.id, i.name as inbox, m.message_id, a.attempt, a.at, a.outcome, a.error
from postbox.attempts a join postbox.messages m on m.id = a.id join postbox.inboxes i on i.id = m.inbox_id;

create view postbox.quarantined_messages as
select q.id, i.name as inbox, q.reason, q.detail, q.message_id, q.tenant, q.source, q.revision, q.ordering_key,
       q.message_type, q.copies, q.received_at, q.headers::jsonb, q.properties::jsonb, q.payload
from postbox.quarantine q join postbox.inboxes i on i.id = q.inbox_id;

-- The join keeps this view from being updatable.
create view postbox.outbox_messages as
select o.id, o.outbox, case when o.state = 'waiting' and o.due_at <= now() then 'ready' else o.state end as state,
       o.message_id, o.tenant, o.ordering_key, o.message_type, o.attempts,
       o.error as reason, o.created_at, case when o.state = 'waiting' then o.due_at end as due_at, o.content_type,
       o.routing_key, o.correlation_id, o.headers, coalesce(o.payload_bytes, convert_to(o.payload, 'UTF8')) as payload,
       o.payload as payload_text
from postbox.outbox o cross join (select) one;

create view postbox.operator_actions as
select a.at, a.actor, a.role, a.action, a.side, a.name, a.message_id, a.tenant, a.detail
from postbox.audit a cross join (select) one;

create view postbox.status as
with active as not materialized (
  select l.name, s.host from postbox.leases l join postbox.sidecars s on s.id = l.holder where s.expires_at > now())
select 'inbox' as side, i.name, i.paused, greatest(b.unfinished - d.count, 0)::bigint as pending, w.count as waiting,
       d.count as dead, (select count(*) from postbox.quarantine q where q.inbox_id = i.id) as quarantined,
       w.keyed + d.keyed as held_keys,
       date_part('epoch', now() - least(case when w.first <= now() then w.first end, (
         select min(r.due_at) from (
           select u.due_at from postbox.unfinished u where u.inbox_id = i.id and u.state = 'ready'
           order by u.turn limit 100) r))) as oldest_due_seconds,
       b.unfinished - d.count >= i.max_pending as "full", b.done::bigint as handled,
       (select string_agg(distinct a.host, ', ') from active a
        where a.name between 'subscribed ' || i.name || ' ' and 'subscribed ' || i.name || '!') as active,
       exists (select from active a where a.name = 'upkeep inbox ' || i.name) as served
from postbox.inboxes i join postbox.backlogs b on b.inbox_id = i.id,
lateral (select count(*) filter (where u.due_at > now()), count(u.lane) filter (where u.due_at > now()) as keyed,
                min(u.due_at) as first
         from postbox.unfinished u
         where u.inbox_id = i.id and u.state = 'waiting') w,
lateral (select count(*), count(u.lane) as keyed from postbox.unfinished u
         where u.inbox_id = i.id and u.state = 'dead') d
union all
select 'outbox', b.name, b.paused, r.count + a.count - a.dead, a.waiting, a.dead, 0,
       (select count(*) from postbox.outbox o
        where o.outbox = b.name and o.state in ('waiting', 'dead') and o.lane is not null and o.attempts > 0),
       date_part('epoch', now() - least((
         select min(w.since) from (
           select case when o.attempts = 0 and o.lane is not null then o.created_at else o.due_at end as since
           from postbox.outbox o where o.outbox = b.name and o.state = 'waiting' and o.due_at between a.first and now()
           order by o.due_at limit 100) w), (
         select o.created_at from postbox.outbox o where o.outbox between b.name and b.name and o.state = 'ready'
         order by o.outbox, o.id limit 1))),
       false, t.published, (select a.host from active a where a.name = 'relay ' || b.name),
       exists (select from active a where a.name = 'upkeep outbox ' || b.name)
from postbox.outboxes b join postbox.outbox_tallies t on t.name = b.name,
lateral (select count(*) from postbox.outbox o where o.outbox = b.name and o.state = 'ready') r,
lateral (select count(*), count(*) filter (where o.state = 'waiting' and o.due_at > now()) as waiting,
                count(*) filter (where o.state = 'dead') as dead,
                min(o.due_at) filter (where o.state = 'waiting') as first
         from postbox.outbox o where o.outbox = b.name and o.state <> 'ready') a;
