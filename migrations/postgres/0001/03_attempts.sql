-- Failed attempts: fail, reject and defer, and the bookkeeping that they share with the sweep.

-- Replaces rows that the caller has locked. `verdict` is abandoned, failed, rejected or deferred.
-- `counted`: the sweep has counted this attempt already.
create function postbox.reschedule(box int, ids bigint[], verdict text, counted boolean, why text, seconds float8)
returns void language plpgsql as $$
declare
  policy postbox.inboxes;
begin
  select * into policy from postbox.inboxes i where i.id = box;
  with gone as (
    delete from postbox.unfinished u where u.id = any (ids)
    returning u.id, u.lane, u.state as was, u.attempts + (not counted)::int as attempt),
  judged as (
    select g.*, verdict = 'rejected' or verdict <> 'deferred' and g.attempt >= policy.max_attempts as dead from gone g),
  replaced as (
    insert into postbox.unfinished (id, inbox_id, lane, attempts, swept, state, due_at, error)
    select j.id, box, j.lane, j.attempt - (verdict = 'deferred')::int, verdict = 'abandoned',
           case when j.dead then 'dead' else 'waiting' end,
           clock_timestamp() + interval '1 second' * case when j.dead then 0 else
             coalesce(seconds, policy.retry_seconds[least(j.attempt, cardinality(policy.retry_seconds))]) end,
           case when j.dead then coalesce(why, 'rolled back without a call to fail') end
    from judged j),
  remembered as (
    insert into postbox.attempts (id, attempt, outcome, error)
    select j.id, j.attempt, verdict, why from judged j where not counted and verdict <> 'deferred')
  insert into postbox.outcomes (inbox_id, count, outcome)
  select box, count(*), case when j.dead then 'dead' else 'retried' end from judged j
  where case when counted then j.dead and j.was <> 'dead' else verdict <> 'deferred' end
  group by j.dead;
end $$;

-- Waits for a sweep that is under way. Rolling the block back gives the lock up again at once.
create function postbox.await_sweep(box int) returns void language plpgsql as $$
begin
  perform pg_advisory_xact_lock_shared(postbox.lock_class('sweep'), box);
  raise sqlstate 'PB000';
exception when sqlstate 'PB000' then
  null;
end $$;

-- A worker's report on an attempt that it has rolled back, before or after the sweep has counted that attempt.
create function postbox.report(message bigint, tried bigint, verdict text, why text, seconds float8)
returns boolean language plpgsql as $$
declare
  seen  record;
  entry bigint;
  fresh boolean;
begin
  if strpos(current_setting('postbox.taken', true), ',' || message || ',') > 0 then
    raise exception 'roll back first: this transaction still holds the claim on id %', message
      using errcode = 'active_sql_transaction',
            hint = 'Otherwise half a change would commit, and then repeat. Call this after the rollback.';
  elsif message is null or tried is null then
    raise exception 'pass the id and the attempt that claim returned' using errcode = 'null_value_not_allowed';
  elsif verdict = 'deferred' and (seconds between 0 and 315360000) is not true then
    raise exception 'defer needs from 0 seconds to 10 years, not %', seconds using errcode = 'invalid_parameter_value';
  end if;
  why := left(coalesce(why, 'no error was given'), 8000);
  -- The rollback has taken back the claim's note of whose turn it was.
  perform set_config(postbox.bookmark_setting(i.name),
                     (i.name, i.id, i.claim_timeout_ms, 0, date_part('epoch', now()), tried > 1)::text, false)
  from postbox.unfinished u join postbox.inboxes i on i.id = u.inbox_id where u.id = message;

  for try in 1..3 loop
    select u.inbox_id, u.attempts, u.swept, u.state, not u.xmax = 0 as marked into seen
    from postbox.unfinished u where u.id = message;
    exit when not found or not seen.marked or seen.attempts <> tried - 1 or seen.state not in ('ready', 'waiting');
    perform from postbox.unfinished u where u.id = message and u.attempts = tried - 1 and not u.xmax = 0
    for update skip locked;
    if found then
      perform postbox.reschedule(seen.inbox_id, array[message], verdict, false, why, seconds);
      return true;
    end if;
    perform postbox.await_sweep(seen.inbox_id);
  end loop;

  -- The sweep came first. Even a late report explains the attempt that the sweep recorded.
  select a.n into entry from postbox.attempts a
  where a.id = message and a.outcome = 'abandoned'
    and a.n = (select max(l.n) from postbox.attempts l where l.id = message and l.attempt = tried)
  for update skip locked;
  if not found then
    return false;
  end if;
  fresh := coalesce(seen.swept and seen.attempts = tried and not seen.marked, false);
  if fresh and (verdict <> 'failed' or seen.state = 'dead') then
    perform from postbox.unfinished u where u.id = message and u.attempts = tried and u.swept and u.xmax = 0
    for update skip locked;
    fresh := found;
    if fresh then
      perform postbox.reschedule(seen.inbox_id, array[message], verdict, true, why, seconds);
    end if;
  end if;
  if verdict <> 'deferred' then
    update postbox.attempts a set outcome = case when fresh then verdict else 'failed' end, error = why
    where a.id = message and a.n = entry;
  elsif fresh then
    delete from postbox.attempts a where a.id = message and a.n = entry;
  end if;
  return fresh;
end $$;

create function postbox.fail(id bigint, attempt bigint, error text) returns boolean language sql
return postbox.report(id, attempt, 'failed', error, null);

create function postbox.reject(id bigint, attempt bigint, error text) returns boolean language sql
return postbox.report(id, attempt, 'rejected', error, null);

create function postbox.defer(id bigint, attempt bigint, seconds float8) returns boolean language sql
return postbox.report(id, attempt, 'deferred', null, seconds);
