-- The sidecar's side of an inbox: leases, and storing deliveries. All of it runs under READ COMMITTED.
-- Errors with SQLSTATE PB001 tell the sidecar that it is no longer the one to do this.

-- Takes the wanted leases that are free and gives up the rest. Returns what `me` holds, and what is paused.
create function postbox.keep_leases(me text, my_host text, wanted text[], renew_seconds float8,
                                    out held text[], out paused text[]) language plpgsql as $$
declare
  free text[];
begin
  if renew_seconds is not null then
    insert into postbox.sidecars values (me, my_host, clock_timestamp() + renew_seconds * interval '1 second')
    on conflict (id) do update set expires_at = excluded.expires_at;
  end if;
  delete from postbox.leases l where l.holder = me and l.name not in (select unnest(wanted));
  for pass in 1..2 loop  -- the second pass looks again, under the lock
    free := array(select w from unnest(wanted) w where w collate "C" not in (
      select l.name from postbox.leases l
      where l.holder in (select s.id from postbox.sidecars s where s.expires_at > clock_timestamp())));
    exit when free = '{}' or not pg_try_advisory_xact_lock(postbox.lock_class('leases'), 0);
    continue when pass = 1;
    insert into postbox.leases select unnest(free), me on conflict (name) do update set holder = me;
    with gone as (
      delete from postbox.sidecars s where s.id in (
        select o.id from postbox.sidecars o where o.expires_at < now() - interval '10 minutes' for update skip locked)
      returning s.id)
    delete from postbox.leases l where l.holder in (select g.id from gone g);
  end loop;
  held := array(select l.name from postbox.leases l where l.holder = me);
  paused := array(select 'inbox ' || i.name from postbox.inboxes i where i.paused
                  union all select 'outbox ' || o.name from postbox.outboxes o where o.paused);
end $$;

create function postbox.require_lease(lease text, me text) returns void language plpgsql as $$
begin
  if not exists (select from postbox.leases l where l.name = lease collate "C" and l.holder = me collate "C") then
    raise exception 'another sidecar has taken over' using errcode = 'PB001';
  end if;
end $$;

-- A stricter setting stays.
create function postbox.commit_durably() returns text language sql
return case when current_setting('synchronous_commit') = 'off' then set_config('synchronous_commit', 'on', true) end;

-- Promotes the first message of each vacated line, if it is still held. The caller has the intake lock.
create function postbox.recheck_keys(box int, after_turn bigint, out rechecked int, out promoted int)
language plpgsql as $$
begin
  with taken as (
    delete from postbox.vacated v where v.ctid = any (array(
      select w.ctid from postbox.vacated w where w.inbox_id = box and w.turn > after_turn order by w.turn limit 5000))
    returning v.lane, v.id),
  moved as (
    delete from postbox.unfinished u where u.id = any (array(
      select (select case when h.state = 'held' then h.id end from postbox.line(box, t.lane, t.id) h
              order by h.place limit 1)
      from taken t))
    returning u.id, u.lane, u.due_at),
  placed as (
    insert into postbox.unfinished (id, lane, due_at, inbox_id, state, turn)
    select m.*, box, 'ready', nextval('postbox.turns') from moved m)
  select (select count(*) from taken), (select count(*) from moved) into rechecked, promoted;
end $$;

-- Puts messages at the back of their keys' lines. The caller has the intake lock, so a key's ids commit in order.
create function postbox.line_up(box int, ids bigint[], lanes text[]) returns void language plpgsql as $$
begin
  with placed as (
    insert into postbox.unfinished (id, inbox_id, lane, due_at, state, turn)
    select p.id, box, p.lane, now(), case when p.free then 'ready' else 'held' end, case when p.free then p.id end
    from (
      select n.id, n.lane, row_number() over (partition by n.lane order by n.id) = 1 and (
        select (select true from postbox.line(box, n.lane, start.id) u order by u.place desc limit 1)
        from (select coalesce(max(s.id), 0) as id from postbox.line_starts s
              where s.lane = n.lane and s.inbox_id = box) start) is null as free
      from (select unnest(ids) as id, unnest(lanes) collate "C" as lane) n offset 0) p
    returning id, lane, state)
  insert into postbox.line_starts (id, inbox_id, lane)
  select p.id - 1, box, p.lane from placed p where p.state = 'ready' and random() * 16 < 1;
end $$;

-- Stores a batch, and returns the places of the events that it did not store.
--
-- The arrays come sorted by identity, so that concurrent batches take their index locks in one order and cannot
-- deadlock. `places` has each event's position in order of delivery, from 1. `me` is null where no lease applies.
create function postbox.accept(
  box_name text, version int, ordered boolean, me text, rule int, as_new boolean, places int[], message_ids text[],
  tenants text[], sources text[], revisions text[], fingerprints bytea[], keys text[], types text[],
  content_types text[], routing_keys text[], header_texts text[], property_texts text[], payloads bytea[],
  bodies bytea[], forms smallint[])
returns table (place int, conflict boolean) language plpgsql as $$
declare
  -- By name, because after a restore an id may be another inbox's.
  box      int := (select i.id from postbox.inboxes i where i.name = box_name collate "C");
  ids      bigint[];
  editions int[];
  stored   bigint[];
  lanes    text[];
  promoted int := 0;
  -- Looking for each original first takes a fifth of the time. So a large batch is inserted as if all of it were new,
  -- unless this session has met a duplicate lately.
  hopeful  boolean := cardinality(places) >= 500 and coalesce(
    nullif(current_setting('postbox.repeated_at', true), '')::float8 < date_part('epoch', now()) - 60, true);
begin
  perform postbox.commit_durably();
  if ordered or as_new then
    perform pg_advisory_xact_lock(postbox.lock_class('intake'), box);
  else
    perform pg_advisory_xact_lock_shared(postbox.lock_class('intake'), box);
  end if;
  if (select i.selectors_version from postbox.inboxes i where i.id = box) is distinct from version then
    raise exception 'the inbox''s selectors have changed' using errcode = 'PB001';
  elsif me is not null then
    perform postbox.require_lease('consume ' || box_name, me);
  end if;

  ids := array(select nextval('postbox.turns') from generate_series(1, cardinality(places)));
  if as_new then
    perform pg_advisory_xact_lock(postbox.lock_class('editions'), box);
    editions := array(
      select (select coalesce(min(m.edition) filter (where m.fingerprint = e.fingerprint), max(m.edition) + e.place, 0)
              from postbox.messages m
              where (m.message_id, m.inbox_id, m.tenant, m.source, m.revision)
                  = (e.message_id, box, e.tenant, e.source, e.revision))
      from unnest(places, message_ids, tenants, sources, revisions, fingerprints)
        e (place, message_id, tenant, source, revision, fingerprint));
  end if;

  loop
    begin
      with given as not materialized (  -- the table's columns, in order
        select ids[unnest(places)], now(), box, unnest(coalesce(editions, array_fill(0, array[cardinality(places)]))),
               rule, unnest(forms), false, unnest(message_ids), unnest(tenants), unnest(sources), unnest(revisions),
               unnest(fingerprints), unnest(keys), unnest(types), unnest(content_types), unnest(routing_keys),
               unnest(header_texts), unnest(property_texts), unnest(payloads), unnest(bodies)),
      unchecked as (
        insert into postbox.messages select * from given where hopeful returning id, tenant, ordering_key),
      checked as (
        insert into postbox.messages select * from given where not hopeful
        on conflict on constraint messages_identity do nothing returning id, tenant, ordering_key)
      select coalesce(array_agg(i.id order by i.id), '{}'),
             array_agg(postbox.lane(i.tenant, i.ordering_key) order by i.id) filter (where ordered)
      into stored, lanes from (table unchecked union all table checked) i;
      exit;
    exception when unique_violation then
      if not hopeful then
        raise;
      end if;
      hopeful := false;
    end;
  end loop;

  if ordered then
    perform postbox.line_up(box, stored, lanes);
    select r.promoted into promoted
    from postbox.recheck_keys(box, coalesce((select f.vacated_turn from postbox.floor_of(box) f), 0)) r;
  else
    insert into postbox.unfinished (id, turn, due_at, inbox_id, state)
    select s, s, now(), box, 'ready' from unnest(stored) s;
  end if;
  -- Written for a batch of duplicates too: its commit then waits until their originals are durable.
  insert into postbox.outcomes (inbox_id, count, outcome) values (box, cardinality(stored), 'accepted');
  if cardinality(stored) + promoted > 0 then
    perform pg_notify('postbox', box_name);
  end if;

  if cardinality(stored) < cardinality(places) then
    perform set_config('postbox.repeated_at', date_part('epoch', now())::text, false);
    -- A null answer: the original was pruned a moment ago, and the sidecar has to try again.
    return query
    select e.place,
           (select not bool_or(m.fingerprint = e.fingerprint or m.fingerprint_rule <> rule and not as_new)
            from postbox.messages m
            where (m.message_id, m.inbox_id, m.tenant, m.source, m.revision)
                = (e.message_id, box, e.tenant, e.source, e.revision))
    from unnest(places, message_ids, tenants, sources, revisions, fingerprints)
      e (place, message_id, tenant, source, revision, fingerprint)
    where ids[e.place] not in (select unnest(stored));
  end if;
end $$;
