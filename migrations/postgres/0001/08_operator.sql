-- Retry and discard. Each returns how many of the ids it changed, and skips a message that a worker has claimed.

create function postbox.retry_incoming(box int, ids bigint[], who text) returns int language plpgsql as $$
declare
  changed  bigint[];
  released bigint[];
  renewed  bigint[];
  lanes    text[];
begin
  perform pg_advisory_xact_lock(postbox.lock_class('intake'), box);
  with gone as (
    delete from postbox.unfinished u where u.id = any (array(
      select c.id from postbox.unfinished c
      where c.id = any (ids) and (c.inbox_id, c.state) is not distinct from (box, 'dead')
         or c.id = any (ids) and (c.inbox_id, c.state) is not distinct from (box, 'waiting') and c.xmax = 0
      for update skip locked))
    returning u.*, u.lane is null
      and (select m.ordering_key from postbox.messages m where m.id = u.id) is not null as released),
  due as (
    insert into postbox.unfinished (id, due_at, inbox_id, attempts, state, lane)
    select g.id, clock_timestamp(), box, case when g.state = 'dead' then 0 else g.attempts end, 'waiting', g.lane
    from gone g where not g.released)
  select coalesce(array_agg(g.id), '{}'), array_agg(g.id order by g.id) filter (where g.released)
  into changed, released from gone g;

  insert into postbox.audit (actor, action, side, name, message_id, tenant)
  select who, 'retry', 'inbox', (select i.name from postbox.inboxes i where i.id = box), m.message_id,
         nullif(m.tenant, '')
  from postbox.messages m where m.id = any (changed);

  -- A dead message that has let go of its key joins the back of that key's line. A line is in order of id.
  if released is not null then
    renewed := array(select nextval('postbox.turns') from unnest(released));
    lanes := array(select postbox.lane(m.tenant, m.ordering_key) from postbox.messages m
                   where m.id = any (released) order by m.id);
    update postbox.attempts a set id = renewed[array_position(released, a.id)] where a.id = any (released);
    update postbox.messages m set id = renewed[array_position(released, m.id)] where m.id = any (released);
    perform postbox.line_up(box, renewed, lanes);
  end if;
  perform pg_notify('postbox', i.name) from postbox.inboxes i where i.id = box;
  return cardinality(changed);
end $$;

-- The message keeps its identity until keep_ids has passed, like one that is done.
create function postbox.discard_incoming(box int, ids bigint[], states text[], who text) returns int
language plpgsql as $$
declare
  changed bigint[];
begin
  perform pg_advisory_xact_lock(postbox.lock_class('intake'), box);
  with gone as (
    delete from postbox.unfinished u where u.id = any (array(
      select c.id from postbox.unfinished c
      where c.id = any (ids) and c.inbox_id + 0 = box and c.state = any (states) for update skip locked))
    returning u.id, u.lane, u.state),
  freed as (
    insert into postbox.vacated (inbox_id, lane, id)
    select box, g.lane, g.id from gone g where g.lane is not null and g.state <> 'held')
  select coalesce(array_agg(g.id), '{}') into changed from gone g;

  with marked as (
    update postbox.messages m set discarded = true where m.id = any (changed) returning m.message_id, m.tenant)
  insert into postbox.audit (actor, action, side, name, message_id, tenant)
  select who, 'discard', 'inbox', (select i.name from postbox.inboxes i where i.id = box), m.message_id,
         nullif(m.tenant, '')
  from marked m;
  insert into postbox.outcomes (inbox_id, count, outcome, ids) values (box, cardinality(changed), 'discarded', changed);
  if (postbox.recheck_keys(box, 0)).promoted > 0 then
    perform pg_notify('postbox', i.name) from postbox.inboxes i where i.id = box;
  end if;
  return cardinality(changed);
end $$;

-- A row that only waits for its deliver_at is left alone: it has not failed.
create function postbox.retry_outgoing(box text, ids bigint[], who text) returns int language plpgsql as $$
declare
  changed int;
begin
  perform postbox.lock_outbox(box);
  with due as (
    update postbox.outbox o
    set state = 'waiting', due_at = clock_timestamp(), attempts = case when o.state = 'dead' then 0 else o.attempts end
    where o.id = any (ids) and o.outbox || '' = box and o.state || '' in ('dead', 'waiting') and o.attempts > 0
    returning o.message_id, o.tenant)
  insert into postbox.audit (actor, action, side, name, message_id, tenant)
  select who, 'retry', 'outbox', box, d.message_id, d.tenant from due d;
  get diagnostics changed = row_count;
  return changed;
end $$;

create function postbox.discard_outgoing(box text, ids bigint[], states text[], who text) returns int
language plpgsql as $$
declare
  lanes text[];
begin
  perform postbox.lock_outbox(box);
  with gone as (
    delete from postbox.outbox o where o.id = any (ids) and o.outbox || '' = box and o.state || '' = any (states)
    returning o.message_id, o.tenant, o.lane),
  recorded as (
    insert into postbox.audit (actor, action, side, name, message_id, tenant)
    select who, 'discard', 'outbox', box, g.message_id, g.tenant from gone g)
  select coalesce(array_agg(g.lane), '{}') into lanes from gone g;
  perform postbox.promote_outgoing(box, lanes);
  return cardinality(lanes);
end $$;
