-- What one sidecar per inbox does in the background: count abandoned attempts, fold the log, prune.

-- The first live entry of each index that workers eat from the front. Leaves a floor when those are slow to reach.
create function postbox.find_front(box int, out ready_turn bigint, out due_at timestamptz, out vacated_turn bigint)
language plpgsql as $$
declare
  started timestamptz := clock_timestamp();
  known   postbox.floors;
  start   postbox.floors;
  took    interval;
begin
  select * into known from postbox.floor_of(box);
  if known.recheck_at > started then
    start := known;
  end if;
  for look in 1..2 loop  -- one slow look may only mean a busy machine
    started := clock_timestamp();
    select (select u.turn from postbox.unfinished u
            where u.inbox_id = box and u.state = 'ready' and u.turn > coalesce(start.ready_turn, 0)
            order by u.turn limit 1),
           (select u.due_at from postbox.unfinished u
            where u.inbox_id = box and u.state = 'waiting' and u.due_at >= coalesce(start.due_at, '-infinity')
            order by u.due_at limit 1),
           (select v.turn from postbox.vacated v
            where v.inbox_id = box and v.turn > coalesce(start.vacated_turn, 0) order by v.turn limit 1)
    into ready_turn, due_at, vacated_turn;
    took := clock_timestamp() - started;
    exit when start.at is not null or known.at is not null or took < interval '1 millisecond';
  end loop;

  if start.at is null and took < interval '1 millisecond' then
    if known.at is not null then
      delete from postbox.floors f where f.inbox_id = box;
    end if;
  elsif start.at is null or known.at < started - interval '250 milliseconds' then
    -- The floor trails the previous one's newest turn, so that it stays below rows that are about to commit.
    delete from postbox.floors f where f.inbox_id = box and f.at >= coalesce(known.at, '-infinity');
    insert into postbox.floors
    select box, started, least(ready_turn - 1, coalesce(known.last_turn, 0)),
           least(vacated_turn - 1, coalesce(known.last_turn, 0)), least(due_at, coalesce(known.at, '-infinity')),
           t.last_value - 1, coalesce(start.recheck_at, started + 50 * took)
    from postbox.turns t;
  end if;
end $$;

-- Claims take from the front of an index, so each walk stops after 100 unclaimed rows: its cost follows the number
-- of claims in flight, not the backlog. A mark further back comes into view as the rows before it are handled.
create function postbox.count_abandoned(box int, from_turn bigint, from_due timestamptz,
                                        out counted int, out retry_due boolean) language plpgsql as $$
declare
  started timestamptz := clock_timestamp();
  marked  bigint[] := '{}';
  clean   int := 0;
  entry   record;
begin
  for entry in select u.id, u.xmax = 0 as clean from postbox.unfinished u
    where u.inbox_id = box and u.state = 'waiting' and u.due_at between from_due and started order by u.due_at
  loop
    if entry.clean then clean := clean + 1; else marked := marked || entry.id; end if;
    exit when clean = 100;
  end loop;
  retry_due := clean > 0;
  clean := 0;
  for entry in select u.id, u.xmax = 0 as clean from postbox.unfinished u
    where u.inbox_id = box and u.state = 'ready' and u.turn >= from_turn order by u.turn
  loop
    if entry.clean then clean := clean + 1; else marked := marked || entry.id; end if;
    exit when clean = 100;
  end loop;

  counted := 0;
  if marked <> '{}' and pg_try_advisory_xact_lock(postbox.lock_class('sweep'), box) then
    marked := array(select u.id from postbox.unfinished u
                    where u.id = any (marked) and not u.xmax = 0 and u.error is null limit 2000 for update skip locked);
    counted := cardinality(marked);
    if counted > 0 then
      perform postbox.reschedule(box, marked, 'abandoned', false, null, null);
    end if;
  end if;
end $$;

-- on_dead = "continue". A worker gets a moment to defer a message that the sweep has just declared dead.
create function postbox.release_dead_keys(box int) returns boolean language plpgsql as $$
begin
  with gone as (
    delete from postbox.unfinished u where u.ctid = any (array(
      select d.ctid from postbox.unfinished d
      where d.inbox_id = box and d.state = 'dead' and (d.lane is null) = false
        and (not d.swept or d.due_at < now() - interval '1 second')
      limit 1000 for update skip locked))
    returning u.*),
  kept as (
    insert into postbox.unfinished (id, due_at, inbox_id, attempts, state, error)
    select g.id, g.due_at, box, g.attempts, 'dead', g.error from gone g)
  insert into postbox.vacated (inbox_id, lane, id) select box, g.lane, g.id from gone g;
  return found;
end $$;

-- Returns the inboxes in which it changed something, or in which a retry has come due. Never waits for a lock.
create function postbox.sweep(boxes int[]) returns table (inbox_id int, changed boolean, wake boolean)
language plpgsql as $$
declare
  inbox record;
  front record;
  step  record;
begin
  for inbox in select i.id, i.name, i.dead_holds_key, i.paused from postbox.inboxes i where i.id = any (boxes) loop
    inbox_id := inbox.id;
    changed := not inbox.dead_holds_key and postbox.release_dead_keys(inbox.id);
    wake := false;
    front := postbox.find_front(inbox.id);
    if front.ready_turn is not null or front.due_at <= clock_timestamp() then
      step := postbox.count_abandoned(inbox.id, front.ready_turn, front.due_at);
      changed := changed or step.counted > 0;
      wake := step.retry_due;
    end if;
    if front.vacated_turn is not null then
      changed := true;
      if pg_try_advisory_xact_lock(postbox.lock_class('intake'), inbox.id) then
        wake := (postbox.recheck_keys(inbox.id, front.vacated_turn - 1)).promoted > 0 or wake;
      end if;
    end if;
    wake := wake and not inbox.paused;
    if wake then
      perform pg_notify('postbox', inbox.name);
    end if;
    if changed or wake then
      return next;
    end if;
  end loop;
end $$;

-- Of the named inboxes, those in which a claim would find something.
create function postbox.claimable(names text[]) returns setof text language plpgsql as $$
begin
  return query
  select i.name::text collate "default" from postbox.inboxes i left join postbox.floor_of(i.id) f on true
  where i.name = any (names) and not i.paused and coalesce(
    (select true from postbox.unfinished u
     where u.inbox_id = i.id and u.state = 'ready' and u.turn > coalesce(f.ready_turn, 0) and u.xmax = 0
     order by u.turn limit 1),
    (select true from postbox.unfinished u
     where u.inbox_id = i.id and u.state = 'waiting' and u.due_at between coalesce(f.due_at, '-infinity') and now()
       and u.xmax = 0
     order by u.due_at limit 1));
end $$;

-- Moves the log into the tallies and into `finished`. Only a `thorough` fold looks for entries that committed long
-- after they were written, because it has to step over all that vacuum has not removed yet.
create function postbox.fold(boxes int[], thorough boolean)
returns table (inbox_id int, done bigint, retried bigint, dead bigint, more boolean) language plpgsql as $$
declare
  tally record;
  sums  record;
begin
  for tally in
    select * from (select t.inbox_id, case when thorough then '-infinity' else t.folded_to end as since
                   from postbox.tallies t where t.inbox_id = any (boxes)) t
    where (select true from postbox.outcomes o
           where o.inbox_id = t.inbox_id and o.at >= t.since order by o.at limit 1)
  loop
    with taken as (
      delete from postbox.outcomes o where o.ctid = any (array(
        select l.ctid from postbox.outcomes l where l.inbox_id = tally.inbox_id and l.at >= tally.since
        order by l.at limit 5000 for update skip locked))
      returning o.*),
    kept as (
      insert into postbox.finished (inbox_id, since, ids, times)
      select tally.inbox_id, clock_timestamp(), array_agg(e.id), array_agg(e.at)
      from (select u.id, t.at, (row_number() over () - 1) / 500 as part from taken t, unnest(t.ids) u (id)) e
      group by e.part)
    select count(*) as entries, max(t.at) as newest,
           coalesce(sum(t.count) filter (where t.outcome = 'accepted'), 0) as accepted,
           coalesce(sum(t.count) filter (where t.outcome = 'done'), 0) as done,
           coalesce(sum(t.count) filter (where t.outcome = 'discarded'), 0) as discarded,
           coalesce(sum(t.count) filter (where t.outcome = 'retried'), 0) as retried,
           coalesce(sum(t.count) filter (where t.outcome = 'dead'), 0) as dead
    into sums from taken t;
    update postbox.tallies t
    set accepted = t.accepted + sums.accepted, done = t.done + sums.done, discarded = t.discarded + sums.discarded,
        folded_to = least(greatest(t.folded_to, sums.newest - interval '5 seconds'), now())
    where t.inbox_id = tally.inbox_id;
    return query select tally.inbox_id, sums.done, sums.retried, sums.dead, sums.entries = 5000;
  end loop;
end $$;

-- A delivery is always inserted as edition 0, so while an identity has any edition left, one of them has to be that.
create function postbox.forget(box int, ids bigint[]) returns void language plpgsql as $$
declare
  names text[];
begin
  perform pg_advisory_xact_lock_shared(postbox.lock_class('editions'), box);
  delete from postbox.attempts a where a.id = any (ids);
  with gone as (delete from postbox.messages m where m.id = any (ids) returning m.message_id)
  select array_agg(g.message_id) into names from gone g;
  update postbox.messages m set edition = 0
  where m.message_id = any (names) and m.edition > 0 and m.edition = (
    select min(e.edition) from postbox.messages e
    where (e.message_id, e.inbox_id, e.tenant, e.source, e.revision)
        = (m.message_id, m.inbox_id, m.tenant, m.source, m.revision));
end $$;

-- Removes about 2,000 expired ids or payloads. True: call again.
create function postbox.prune(boxes int[]) returns boolean language plpgsql as $$
declare
  inbox  record;
  old    record;
  budget int := 2000;
begin
  delete from postbox.line_starts s where s.ctid = any (array(
    select o.ctid from postbox.line_starts o where o.at < now() - interval '10 minutes'
    order by o.at limit 10000 for update skip locked));
  for inbox in select i.id, now() - i.keep_ids as ids_before, now() - i.keep_payloads as payloads_before
    from postbox.inboxes i where i.id = any (boxes)
  loop
    for old in
      (select f.ctid, f.ids, true as expired from postbox.finished f
       where f.inbox_id = inbox.id and f.stripped and f.since < inbox.ids_before order by f.since limit 200)
      union all
      (select f.ctid, f.ids, f.since < inbox.ids_before from postbox.finished f
       where f.inbox_id = inbox.id and not f.stripped and f.since < inbox.payloads_before order by f.since limit 200)
    loop
      if old.expired then
        perform postbox.forget(inbox.id, old.ids);
        delete from postbox.finished f where f.ctid = old.ctid;
      else
        update postbox.messages m set payload = null, body = null, headers = null, properties = null, form = 0
        where m.id = any (old.ids);
        update postbox.finished f set stripped = true where f.ctid = old.ctid;
      end if;
      budget := budget - greatest(cardinality(old.ids), 10);
      if budget <= 0 then
        return true;
      end if;
    end loop;
  end loop;
  return false;
end $$;
