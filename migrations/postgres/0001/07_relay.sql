-- The sidecar's side of an outbox. The relay and the operator's actions take turns under the outbox's lock.

create function postbox.lock_outbox(box text) returns void language sql
return pg_advisory_xact_lock(postbox.lock_class('relay'), hashtext(box));

-- The newest id given out and the time, and then the transactions that are writing. Once those have ended, no row can
-- appear at or below that id, or due before that time. A prepared transaction has no stable name, so it makes `writers`
-- null.
create function postbox.outbox_horizon(out last_id bigint, out at float8, out writers text[]) language plpgsql as $$
begin
  at := date_part('epoch', clock_timestamp());
  select case when s.is_called then s.last_value else 0 end into last_id from postbox.outbox_id_seq s;
  select case when count(*) = count(l.pid) then coalesce(array_agg(l.virtualtransaction), '{}') end into writers
  from pg_locks l
  where l.relation = 'postbox.outbox'::regclass and l.mode = 'RowExclusiveLock'
    and l.database = (select d.oid from pg_database d where d.datname = current_database())
    and l.pid is distinct from pg_backend_pid();
end $$;

-- Of the named outboxes, those with something to publish, or whose ids have started over.
create function postbox.outboxes_due(names text[], after_ids bigint[], due_froms float8[])
returns setof text language plpgsql as $$
begin
  return query
  select b.name from unnest(names, after_ids, due_froms) b (name, after_id, due_from)
  where b.after_id > (select s.last_value from postbox.outbox_id_seq s) or coalesce(
    (select true from postbox.outbox o
     where o.outbox between b.name and b.name and o.state = 'ready' and o.id > b.after_id
     order by o.outbox, o.id limit 1),
    (select true from postbox.outbox o
     where o.outbox = b.name and o.state = 'waiting' and o.due_at between to_timestamp(b.due_from) and now()
     order by o.due_at limit 1));
end $$;

-- Gives each of these keys a head, if all its rows are held.
create function postbox.promote_outgoing(box text, lanes text[]) returns void language plpgsql as $$
begin
  update postbox.outbox o set state = 'waiting', due_at = clock_timestamp()
  where o.id = any (array(
    select (select case when f.state = 'held' then f.id end from postbox.outbox f
            where f.outbox = box and f.lane = l.lane order by f.state = 'held', f.id limit 1)
    from (select distinct unnest(lanes) as lane) l));
end $$;

-- Records what the broker answered. Repeating a call changes nothing more.
-- A failure's `waits` entry is its backoff in seconds, or null if the row is dead. A row is deleted only if its message
-- id matches too: after a failover or a restore, its id may belong to a new row.
create function postbox.settle_outgoing(
  box text, confirmed bigint[], message_ids text[], failed bigint[], tries int[], waits float8[], errors text[],
  to_hold bigint[], published bigint)
returns void language plpgsql as $$
declare
  lanes   text[];
  failure record;
  key     text;
begin
  with gone as (
    delete from postbox.outbox o
    where o.id = any (confirmed) and ((o.id, o.message_id) in (select unnest(confirmed), unnest(message_ids))) is true
    returning o.lane),
  held as (
    update postbox.outbox o set state = 'held', lane = postbox.lane(o.tenant, o.ordering_key)
    where o.id = any (to_hold) and coalesce(o.lane, '') = '' returning o.lane)
  select array(select g.lane from gone g where g.lane is not null union all select h.lane from held h) into lanes;

  for failure in select * from unnest(failed, tries, waits, errors) f (id, attempts, wait, error) loop
    update postbox.outbox o
    set state = case when failure.wait is null then 'dead' else 'waiting' end, attempts = failure.attempts,
        due_at = clock_timestamp() + coalesce(failure.wait, 0) * interval '1 second', error = failure.error,
        lane = postbox.lane(o.tenant, o.ordering_key)
    where o.id = failure.id returning o.lane into key;
    if key is not null then  -- a row that committed late may have become the key's head meanwhile
      update postbox.outbox o set state = 'held'
      where o.outbox = box and o.lane = key and (o.state = 'held') = false and o.id <> failure.id;
    end if;
  end loop;
  if lanes <> '{}' then
    perform postbox.promote_outgoing(box, lanes);
  end if;
  if settle_outgoing.published > 0 then
    update postbox.outbox_tallies t set published = t.published + settle_outgoing.published where t.name = box;
  end if;
end $$;

-- Keys that have rows set aside. It goes backwards, because a line's deleted rows are at its front.
create function postbox.outgoing_lanes(box text, most int) returns setof text language sql stable
begin atomic
  with recursive found (lane) as (
    (select o.lane from postbox.outbox o where o.outbox = box and o.lane is not null order by o.lane desc limit 1)
    union all
    select n.lane from found f, lateral (
      select o.lane from postbox.outbox o where o.outbox = box and o.lane < f.lane order by o.lane desc limit 1) n)
  select f.lane from found f limit most;
end;

-- The next rows to publish, apart from those that the relay has: due ones with the start of their keys' lines, then
-- ready ones. A ready row whose key has rows set aside is set aside too.
--
-- The last row returned has no id. Its `scanned_to` is null if every ready row was seen, and otherwise the last id
-- that was; its `attempts` is 1 if another call would find more; its `created` is the earliest due_at that has come.
create function postbox.fetch_outgoing(
  box text, after_id bigint, due_from float8, known bigint[], max_rows int, max_bytes bigint, max_per_key int)
returns table (
  id bigint, scanned_to bigint, attempts int, follower boolean, payload text, payload_bytes bytea, message_id text,
  ordering_key text, tenant text, message_type text, routing_key text, headers text, content_type text,
  correlation_id text, created float8)
language plpgsql as $$
declare
  -- Usually few keys have rows set aside. A list of them all spares each ready row a search of the index.
  few      constant int := 16;
  lanes    text[] collate "C" := array(select * from postbox.outgoing_lanes(box, few + 1));
  earliest timestamptz := (
    select o.due_at from postbox.outbox o
    where o.outbox = box and o.state = 'waiting' and o.due_at between to_timestamp(due_from) and statement_timestamp()
    order by o.due_at limit 1);
  due      record;
  ready    record;
begin
  select coalesce(array_agg(c.id) filter (where c.before < max_bytes / 2), '{}') as ids,
         coalesce(sum(c.bytes) filter (where c.before < max_bytes / 2), 0) as bytes,
         count(*) >= (max_rows + 1) / 2 or coalesce(max(c.before) >= max_bytes / 2, false) as more
  into due
  from (
    select l.id, l.bytes, sum(l.bytes) over (rows unbounded preceding) - l.bytes as before
    from (
      select line.* from (
        select o.id, o.lane, coalesce(octet_length(o.payload), octet_length(o.payload_bytes))
                             + coalesce(pg_column_size(o.headers), 0) as bytes
        from postbox.outbox o
        where o.outbox = box and o.state = 'waiting' and o.due_at between earliest and statement_timestamp()
          and o.id not in (select unnest(known))
        order by o.due_at offset 0) head,
      lateral (
        select head.id, head.bytes
        union all
        (select f.id, coalesce(octet_length(f.payload), octet_length(f.payload_bytes))
                      + coalesce(pg_column_size(f.headers), 0)
         from postbox.outbox f
         where f.outbox = box and f.lane between head.lane and head.lane and (f.state = 'held') = true
           and f.id not in (select unnest(known))
         order by f.lane, f.state = 'held', f.id limit max_per_key - 1)) line
      limit (max_rows + 1) / 2) l) c;

  select array_agg(c.id) filter (where c.fits and not c.blocked) as ids,
         array_agg(c.id) filter (where c.fits and c.blocked) as blocked,
         case when count(*) >= max_rows - cardinality(due.ids) or not bool_and(c.fits)
           then coalesce(max(c.id) filter (where c.fits), after_id) end as scanned_to
  into ready
  from (
    select r.id, r.blocked,
           sum(r.bytes * (not r.blocked)::int) over (rows between unbounded preceding and 1 preceding)
             + due.bytes >= max_bytes is not true as fits
    from (
      select o.id, coalesce(octet_length(o.payload), octet_length(o.payload_bytes))
                   + coalesce(pg_column_size(o.headers), 0) as bytes,
             lanes <> '{}' and o.ordering_key is not null
             and (cardinality(lanes) > few or postbox.lane(o.tenant, o.ordering_key) = any (lanes)) and (
               select true from postbox.outbox a
               where a.outbox = box and a.lane = postbox.lane(o.tenant, o.ordering_key)
               order by a.state = 'held' desc, a.id desc limit 1) is not null as blocked
      from postbox.outbox o
      where o.outbox between box and box and o.state = 'ready' and o.id > after_id
        and o.id not in (select unnest(known))
      order by o.outbox, o.id limit max_rows - cardinality(due.ids)) r) c;

  if ready.blocked is not null then
    update postbox.outbox o set state = 'held', lane = postbox.lane(o.tenant, o.ordering_key)
    where o.id = any (ready.blocked);
  end if;
  -- With synchronous_commit off, an application's row can be read before it is durable, and a crash could then undo
  -- a transaction that has been published. This lock is a write, so our commit waits until all before it is durable.
  if (due.ids || ready.ids) <> '{}' then
    perform from postbox.outbox_tallies t where t.name = box for update;
    perform postbox.commit_durably();
  end if;
  return query
  select o.id, null::bigint, o.attempts, o.state = 'held', o.payload, o.payload_bytes, o.message_id, o.ordering_key,
         o.tenant, o.message_type, o.routing_key, o.headers::text, o.content_type, o.correlation_id,
         date_part('epoch', o.created_at)
  from postbox.outbox o where o.id = any (due.ids || ready.ids) order by o.id;

  scanned_to := ready.scanned_to;
  attempts := (due.more or ready.scanned_to is not null)::int;
  created := date_part('epoch', earliest);
  return next;
end $$;
