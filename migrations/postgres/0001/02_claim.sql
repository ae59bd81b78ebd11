-- claim and complete.
--
-- A claim does all the writing: it deletes the message's `unfinished` row and logs it as done. A check at commit time
-- lets that stand only if complete() was called. These transaction-local settings, which follow savepoints, carry
-- the state in between:
--   postbox.taken    the ids that are claimed, as ',1,2,'
--   postbox.held     those of them that are not completed
--   postbox.claimed  'ready' or 'retry', with ' keyed' after it once a message with an ordering key was claimed

create function postbox.floor_of(box int) returns setof postbox.floors language sql stable
begin atomic
  select * from postbox.floors f
  where f.inbox_id = box and f.at > statement_timestamp() - interval '10 seconds' order by f.at desc limit 1;
end;

-- Serializable claims of one inbox would abort each other, and each abort would cost an attempt, so they take turns.
-- One that would find nothing gives its turn up again, by rolling the block back: its transaction may go on for long.
create function postbox.serial_turn(box int, name text) returns boolean language plpgsql as $$
begin
  if pg_try_advisory_xact_lock(postbox.lock_class('serial claim'), box)
      and exists (select from postbox.claimable(array[name])) then
    return true;
  end if;
  raise sqlstate 'PB000';
exception when sqlstate 'PB000' then
  return false;
end $$;

-- A session's place in an inbox. For a tenth of a second it resumes from there, which spares it the inbox's settings,
-- the retries, and the deleted rows at the front of the index. Losing it, as behind a pooler, costs only time.
create type postbox.bookmark as (inbox text, inbox_id int, timeout_ms int, turn bigint, until float8, retried boolean);

create function postbox.bookmark_setting(inbox text) returns text language sql immutable
return 'postbox.at_' || (hashtext(inbox) & 255)::text;

create function postbox.take(wanted text, max_rows bigint)
returns table (
  id bigint, attempt int, tenant text, source text, message_id text, revision text, ordering_key text,
  message_type text, content_type text, routing_key text, headers text, properties text, payload bytea, body bytea,
  form smallint, received_at timestamptz)
language plpgsql rows 10 as $$
declare
  slot    text := postbox.bookmark_setting(wanted);
  mark    postbox.bookmark := nullif(current_setting(slot, true), '')::postbox.bookmark;
  so_far  text := coalesce(current_setting('postbox.claimed', true), '');
  resumed boolean := mark.inbox = wanted and date_part('epoch', clock_timestamp()) < mark.until and max_rows > 0
                     and current_setting('transaction_isolation') <> 'serializable';
  -- After a retry it is a new message's turn. That lapses, because a claim that rolls back cannot use it up.
  yields  boolean := mark.retried and mark.inbox = wanted and date_part('epoch', clock_timestamp()) < mark.until + 60;
  started timestamptz;
  box     record;
  ids     bigint[];
  used    int;
  last    bigint;
  keyed   boolean;
begin
  if so_far ^@ 'retry' then  -- a retried message has its transaction to itself
    return;
  end if;
  loop
    if resumed is not true then
      started := clock_timestamp();
      select i.id, i.claim_timeout_ms, i.paused, f.ready_turn, f.due_at into box
      from postbox.inboxes i left join postbox.floor_of(i.id) f on true where i.name = wanted collate "C";
      if not found then
        raise exception 'no inbox %; known inboxes: %', quote_nullable(wanted),
          coalesce((select string_agg(i.name, ', ' order by i.name) from postbox.inboxes i), 'none')
          using errcode = 'undefined_object', hint = 'A sidecar registers its inboxes when it starts.';
      elsif max_rows is null or max_rows < 1 then
        raise exception 'claim needs a max_rows of at least 1' using errcode = 'invalid_parameter_value';
      elsif box.paused then
        return;
      elsif current_setting('transaction_isolation') = 'serializable' and not postbox.serial_turn(box.id, wanted) then
        return;
      end if;
      mark := (wanted, box.id, box.claim_timeout_ms, coalesce(box.ready_turn, 0),
               date_part('epoch', started) + 0.1, false);
      if so_far = '' and yields is not true then
        delete from postbox.unfinished u where u.ctid = (
          select w.ctid from postbox.unfinished w
          where w.inbox_id = mark.inbox_id and w.state = 'waiting'
            and w.due_at between coalesce(box.due_at, '-infinity') and started
            and w.xmax = 0  -- otherwise it is claimed, or rolled back and not yet counted
          order by w.due_at limit 1 for update skip locked)
        returning array[u.id], u.attempts, u.lane is not null into ids, used, keyed;
        exit when found;
      end if;
    end if;
    with taken as (
      delete from postbox.unfinished u where u.ctid = any (array(
        select r.ctid from postbox.unfinished r
        where r.inbox_id = mark.inbox_id and r.state = 'ready' and r.turn > mark.turn and r.xmax = 0
        order by r.turn limit least(max_rows, 10000) for update skip locked))
      returning u.id, u.turn, u.lane)
    select array_agg(t.id), max(t.turn), bool_or(t.lane is not null) into ids, last, keyed from taken t;
    exit when ids is not null;
    if (resumed or yields) is not true then
      return;
    end if;
    resumed := false;
    yields := false;
  end loop;

  -- After that turn the bookmark expires, so that the next claim looks for retries again.
  so_far := set_config(slot, (wanted, mark.inbox_id, mark.timeout_ms, coalesce(last, mark.turn),
                              case when yields then 0 else mark.until end, used is not null)::text, false)
    || set_config('postbox.taken',
                  concat(current_setting('postbox.taken', true), ',', array_to_string(ids, ','), ','), true)
    || set_config('postbox.held', coalesce(nullif(current_setting('postbox.held', true), ''), ',')
                                  || array_to_string(ids, ',') || ',', true)
    || set_config('postbox.claimed', case when used is null then 'ready' else 'retry' end
                                     || case when keyed or so_far = 'ready keyed' then ' keyed' else '' end, true)
    || set_config('idle_in_transaction_session_timeout', least(mark.timeout_ms, nullif(1000 * date_part('epoch',
                    current_setting('idle_in_transaction_session_timeout')::interval), 0))::int::text, true);
  set constraints postbox.completed deferred;  -- even after SET CONSTRAINTS ALL IMMEDIATE

  return query
  with logged as (
    insert into postbox.outcomes (inbox_id, count, outcome, ids) values (mark.inbox_id, cardinality(ids), 'done', ids))
  select m.id, coalesce(used, 0) + 1, m.tenant, m.source, m.message_id, m.revision, m.ordering_key, m.message_type,
         m.content_type, m.routing_key, m.headers, m.properties, m.payload, m.body, m.form, m.received_at
  from postbox.messages m where m.id = any (ids) order by m.id;
end $$;

-- Declared stable only so that the planner inlines it: a column that the caller does not select is then never
-- parsed. take() stays volatile, and runs once.
create function postbox.claim(inbox text, max_rows bigint default 1)
returns table (
  id bigint, attempt int, tenant text, source text, message_id text, revision text, ordering_key text,
  message_type text, content_type text, routing_key text, headers jsonb, properties jsonb, payload bytea,
  payload_text text, payload_json jsonb, received_at timestamptz)
language sql stable rows 10
begin atomic
  select t.id, t.attempt, nullif(t.tenant, ''), nullif(t.source, ''), t.message_id, nullif(t.revision, ''),
         t.ordering_key, t.message_type, t.content_type, t.routing_key, t.headers::jsonb, t.properties::jsonb,
         t.payload,
         case when t.form > 0 then convert_from(coalesce(t.body, t.payload), 'UTF8') collate "default" end,
         case when t.form > 1 then convert_from(coalesce(t.body, t.payload), 'UTF8')::jsonb end,
         t.received_at
  from postbox.take(inbox, max_rows) t;
end;

create function postbox.require_completed() returns trigger language plpgsql as $$
begin
  -- Null in a session that has never claimed, such as a replication worker. After RESET ALL it is '', and fails.
  if pg_catalog.current_setting('postbox.held', true) <> ',' then
    raise exception 'cannot commit: claimed without postbox.complete: id %',
      left(btrim(current_setting('postbox.held'), ','), 200)
      using errcode = 'invalid_transaction_termination',
            hint = 'Claim, change and complete in one transaction, not in autocommit. To give up, roll back.';
  end if;
  return null;
end $$;
create constraint trigger completed after insert on postbox.outcomes deferrable initially deferred
for each row when (new.outcome = 'done') execute function postbox.require_completed();
alter table postbox.outcomes enable always trigger completed;

-- Gives each completed message's key to the next message of that key.
create function postbox.pass_keys(ids bigint[]) returns void language plpgsql as $$
begin
  with done as materialized (
    select m.id, m.inbox_id, l.lane,
           (select h.address from postbox.line(m.inbox_id, l.lane, m.id) h order by h.place limit 1) as successor
    from postbox.messages m, postbox.lane(m.tenant, m.ordering_key) l (lane)
    where m.id = any (ids) and m.ordering_key is not null),
  moved as (
    delete from postbox.unfinished u where u.ctid = any (array(select d.successor from done d))
    returning u.ctid as address, u.id, u.inbox_id, u.lane, u.due_at),
  promoted as (
    insert into postbox.unfinished (id, inbox_id, lane, due_at, state, turn)
    select m.id, m.inbox_id, m.lane, m.due_at, 'ready', nextval('postbox.turns') from moved m)
  insert into postbox.vacated (inbox_id, lane, id)
  select d.inbox_id, d.lane, d.id from done d
  where d.successor is null or d.successor not in (select m.address from moved m);
end $$;

create function postbox.complete(id bigint) returns void language plpgsql as $$
declare
  held text := current_setting('postbox.held', true);
begin
  if strpos(held, ',' || id || ',') > 0 then
    held := set_config('postbox.held', replace(held, ',' || id || ',', ','), true);
  else
    raise exception 'cannot complete id %: this transaction has not claimed it, or has completed it already', id
      using errcode = 'object_not_in_prerequisite_state';
  end if;
  if current_setting('postbox.claimed') like '% keyed' then
    perform postbox.pass_keys(array[id]);
  end if;
end $$;

create function postbox.complete_all(ids bigint[]) returns void language plpgsql as $$
declare
  held  text := coalesce(current_setting('postbox.held', true), '');
  stray bigint[];
begin
  if coalesce(cardinality(ids), 0) = 0 then
    return;
  elsif held = ',' || array_to_string(ids, ',', 'null') || ',' then
    held := set_config('postbox.held', ',', true);
  else
    select array_agg(g.id) filter (where h.id is null),
           ',' || coalesce(string_agg(h.id || ',', '') filter (where g.id is null), '')
    into stray, held
    from unnest(ids) g (id) full join unnest(string_to_array(btrim(held, ','), ',')::bigint[]) h (id) on g.id = h.id;
    if stray is not null then
      perform postbox.complete(stray[1]);  -- raises
    end if;
    held := set_config('postbox.held', held, true);
  end if;
  if current_setting('postbox.claimed') like '% keyed' then
    perform postbox.pass_keys(ids);
  end if;
end $$;
