-- Read-only views, for MySQL and SQLite alike. Their names and columns are public, except those of postbox_backlogs.

-- Counts unfinished messages without reading them.
[create view] postbox_backlogs as
select t.inbox_id, t.accepted, t.accepted - t.done - t.discarded - (
         select count(*) from postbox_outcomes o [index postbox_outcomes_order]
         where o.inbox_id = t.inbox_id and o.outcome in ('done', 'discarded')) as unfinished,
       t.done + (select count(*) from postbox_outcomes o [index postbox_outcomes_order]
                 where o.inbox_id = t.inbox_id and o.outcome = 'done') as done
from postbox_tallies t;

-- To a reader, a message that is on a ticket, or whose time has come, is ready.
[create view] postbox_inbox_messages as
select m.id, [text i.name] as inbox,
       [text case when u.id is null then case when m.discarded then 'discarded' else 'done' end
                  when u.state in ('taken', 'claimed') or u.state = 'waiting' and u.due_at <= [now] then 'ready'
                  else u.state end] as state,
       [text m.message_id] as message_id, [text nullif(m.tenant, '')] as tenant, [text nullif(m.source, '')] as source,
       [text nullif(m.revision, '')] as revision, [text m.ordering_key] as ordering_key,
       [text m.message_type] as message_type,
       coalesce(u.attempts, (select count(*) from postbox_attempts a where a.id = m.id)) as attempts,
       case when u.state = 'waiting' then (
         select coalesce(a.error, 'rolled back without a call to fail') from postbox_attempts a
         where a.id = m.id order by a.n desc limit 1) else u.error end as reason,
       [time m.received_at] as received_at, [time case when u.state = 'waiting' then u.due_at end] as due_at,
       [text m.content_type] as content_type, [text m.routing_key] as routing_key, [text m.headers] as headers,
       [text m.properties] as properties, m.payload,
       [text case when m.form > 0 then coalesce(m.body, m.payload) end] as payload_text
from postbox_messages m join postbox_inboxes i on i.id = m.inbox_id left join postbox_unfinished u on u.id = m.id;

[create view] postbox_inbox_attempts as
select a.id, [text i.name] as inbox, [text m.message_id] as message_id, a.attempt, [time a.at] as at,
       [text a.outcome] as outcome, a.error
from postbox_attempts a join postbox_messages m on m.id = a.id join postbox_inboxes i on i.id = m.inbox_id;

[create view] postbox_quarantined_messages as
select q.id, [text i.name] as inbox, q.reason, q.detail, [text q.message_id] as message_id, [text q.tenant] as tenant,
       [text q.source] as source, [text q.revision] as revision, [text q.ordering_key] as ordering_key,
       [text q.message_type] as message_type, q.copies, [time q.received_at] as received_at,
       [text q.headers] as headers, [text q.properties] as properties, q.payload
from postbox_quarantine q join postbox_inboxes i on i.id = q.inbox_id;

-- The joins keep these two from taking a DELETE.
[create view] postbox_outbox_messages as
select o.id, [text o.outbox] as outbox,
       [text case when o.state = 'waiting' and o.due_at <= [now] then 'ready' else o.state end] as state,
       nullif(o.message_id, '') as message_id, nullif(o.tenant, '') as tenant,
       nullif(o.ordering_key, '') as ordering_key, nullif(o.message_type, '') as message_type, o.attempts,
       o.error as reason, [time o.created_at] as created_at,
       [time case when o.state = 'waiting' then o.due_at end] as due_at,
       coalesce(nullif(o.content_type, ''),
                case when o.payload is null then 'application/octet-stream' else 'application/json' end)
         as content_type,
       nullif(o.routing_key, '') as routing_key, nullif(o.correlation_id, '') as correlation_id, o.headers,
       [bytes coalesce(o.payload_bytes, [bytes o.payload])] as payload, o.payload as payload_text
from postbox_outbox o join postbox_outboxes b on b.name = o.outbox;

[create view] postbox_operator_actions as
select [time a.at] as at, [text a.actor] as actor, [text a.role] as role, [text a.action] as action,
       [text a.side] as side, [text a.name] as name, [text a.message_id] as message_id, [text a.tenant] as tenant,
       [text a.detail] as detail
from postbox_audit a join postbox_migrations v on v.version = 1;

-- MySQL sorts in a correlated subquery unless its ORDER BY begins with the correlated column.
-- Each outer LIMIT keeps a subquery from being run once for each use of its result.
[create view] postbox_status as
select [text 'inbox'] as side, [text f.name] as name, f.paused, f.unfinished - f.dead as pending, f.waiting, f.dead,
       f.quarantined, f.held_keys,
       ([now] - coalesce(case when f.retry_since < f.ready_since then f.retry_since end, f.ready_since, f.retry_since))
         / 1e3 as oldest_due_seconds,
       f.unfinished - f.dead >= f.max_pending as `full`, f.done as handled,
       [text replace(f.active, ',', ', ')] as active, f.served
from (
  select i.name, i.paused, i.max_pending, b.unfinished, b.done,
         (select count(*) from postbox_unfinished u [index postbox_due]
          where u.inbox_id = i.id and u.state = 'waiting' and u.due_at > [now]) as waiting,
         (select count(*) from postbox_unfinished u [index postbox_due]
          where u.inbox_id = i.id and u.state = 'dead') as dead,
         (select count(*) from postbox_quarantine q where q.inbox_id = i.id) as quarantined,
         case when instr(i.selectors, '"ordering_key":[]') = 0 then (
           select count(u.lane) from postbox_unfinished u [index postbox_due]
           where u.inbox_id = i.id and u.state = 'dead') + (
           select count(u.lane) from postbox_unfinished u [index postbox_due]
           where u.inbox_id = i.id and u.state = 'waiting' and u.due_at > [now]) else 0 end as held_keys,
         (select u.due_at from postbox_unfinished u [index postbox_due]
          where u.inbox_id = i.id and u.state = 'waiting' and u.due_at <= [now]
            order by u.inbox_id, u.due_at limit 1) as retry_since,
         (select m.received_at from postbox_messages m where m.id = (
            select u.id from postbox_unfinished u [index postbox_due]
            where u.inbox_id = i.id and u.state = 'ready'
            order by u.inbox_id, u.due_at, u.id limit 1)) as ready_since,
         (select group_concat(distinct s.host) from postbox_leases l join postbox_sidecars s on s.id = l.holder
          where l.name = 'subscribed ' || i.name || ' ' || s.id and s.expires_at > [now]) as active,
         exists (select 1 from postbox_leases l join postbox_sidecars s on s.id = l.holder
                 where l.name = 'upkeep inbox ' || i.name and s.expires_at > [now]) as served
  from postbox_inboxes i join postbox_backlogs b on b.inbox_id = i.id limit 1000000) f
union all
select [text 'outbox'], [text f.name], f.paused, f.unsent - f.dead, f.waiting, f.dead, 0, f.held_keys,
       ([now] - coalesce(case when f.retry_since < f.ready_since then f.retry_since end, f.ready_since, f.retry_since))
         / 1e3,
       0, f.published, [text f.active], f.served
from (
  select b.name, b.paused, b.published,
         (select count(*) from postbox_outbox o [index postbox_outbox_due] where o.outbox = b.name) as unsent,
         (select count(*) from postbox_outbox o [index postbox_outbox_due]
          where o.outbox = b.name and o.state = 'waiting' and o.due_at > [now]) as waiting,
         (select count(*) from postbox_outbox o [index postbox_outbox_due]
          where o.outbox = b.name and o.state = 'dead') as dead,
         (select count(*) from postbox_outbox o [index postbox_outbox_lanes]
          where o.outbox = b.name and o.lane is not null and o.state in ('waiting', 'dead') and o.attempts > 0)
           as held_keys,
         (select o.due_at from postbox_outbox o [index postbox_outbox_due]
          where o.outbox = b.name and o.state = 'waiting' and o.due_at <= [now]
          order by o.outbox, o.due_at limit 1) as retry_since,
         (select o.created_at from postbox_outbox o [index postbox_outbox_due]
          where o.outbox = b.name and o.state = 'ready'
          order by o.outbox, o.due_at, o.id limit 1) as ready_since,
         (select s.host from postbox_leases l join postbox_sidecars s on s.id = l.holder
          where l.name = 'relay ' || b.name and s.expires_at > [now]) as active,
         exists (select 1 from postbox_leases l join postbox_sidecars s on s.id = l.holder
                 where l.name = 'upkeep outbox ' || b.name and s.expires_at > [now]) as served
  from postbox_outbox_tallies b limit 1000000) f;
