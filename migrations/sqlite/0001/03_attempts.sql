-- fail, reject and defer: a worker's report on an attempt that it has rolled back, before or after the sweep has
-- counted that attempt.

-- The last report, as far as it has been worked out. A trigger has no variables.
create table postbox_last_report (id integer, in_time integer, counted integer, was text, is_dead integer);

create view postbox_reported as select id, in_time from postbox_last_report;

create view postbox_report (id, attempt, verdict, error, seconds) as select null, null, null, null, null where 0;
create trigger postbox_report instead of insert on postbox_report begin
  select raise(abort, 'pass the id and the attempt that claim returned') where new.id is null or new.attempt is null;
  select raise(abort, 'defer needs from 0 seconds to 10 years')
  where new.verdict = 'deferred' and not coalesce(new.seconds between 0 and 315360000, 0);
  select raise(abort, 'roll back first: this attempt is claimed or completed, and half a change would commit')
  where coalesce((select claimed is not null from postbox_unfinished where id = new.id), exists (
    select 1 from postbox_outcomes where id = new.id and attempt = new.attempt and outcome = 'done'));

  -- A row that is due counts as taken: postbox_next was rolled back with the business transaction.
  delete from postbox_last_report;
  insert into postbox_last_report
  select new.id, coalesce(u.attempts + 1 = new.attempt and (
           u.state = 'taken' or u.state in ('ready', 'waiting') and u.due_at <= (select ms from postbox_now))
         or u.swept and u.attempts = new.attempt, 0),
         u.swept and u.attempts = new.attempt, u.state,
         new.verdict = 'rejected' or new.verdict = 'failed' and new.attempt >= i.max_attempts
  from (select 1) left join postbox_unfinished u on u.id = new.id left join postbox_inboxes i on i.id = u.inbox_id;

  update postbox_unfinished
  set (state, due_at, takes, error) = (
        select case when r.is_dead then 'dead' else 'waiting' end,
               (select ms from postbox_now) + case when r.is_dead then 0 else coalesce(
                 cast(new.seconds * 1000 as integer),
                 (select s.wait_ms from postbox_schedule s
                  where s.inbox_id = postbox_unfinished.inbox_id and s.attempt <= new.attempt
                  order by s.attempt desc limit 1)) end,
               takes + (r.was <> 'taken' and not r.counted), case when r.is_dead then new.error end
        from postbox_last_report r),
      attempts = new.attempt - (new.verdict = 'deferred'), swept = 0, ticket = null
  where id = (select id from postbox_last_report where in_time);
  delete from postbox_attempts
  where id = (select id from postbox_last_report where in_time)
    and n = (select takes from postbox_unfinished where id = new.id);
  insert into postbox_attempts
  select u.id, u.takes, (select ms from postbox_now), new.attempt, new.verdict, new.error
  from postbox_last_report r cross join postbox_unfinished u on u.id = r.id
  where r.in_time and new.verdict <> 'deferred';
  insert into postbox_outcomes (inbox_id, at, outcome, id)
  select u.inbox_id, (select ms from postbox_now), case when r.is_dead then 'dead' else 'retried' end, u.id
  from postbox_last_report r cross join postbox_unfinished u on u.id = r.id
  where r.in_time and case when r.counted then r.is_dead and r.was <> 'dead' else new.verdict <> 'deferred' end;

  -- Even a late report explains the attempt that the sweep recorded.
  update postbox_attempts set outcome = 'failed', error = new.error
  where id = new.id and outcome = 'abandoned' and new.verdict <> 'deferred'
    and n = (select max(n) from postbox_attempts where id = new.id and attempt = new.attempt);
end;

create view postbox_fail (id, attempt, error) as select null, null, null where 0;
create trigger postbox_fail instead of insert on postbox_fail begin
  insert into postbox_report values (cast(new.id as integer), cast(new.attempt as integer), 'failed',
                                     substr(coalesce(new.error, 'no error was given'), 1, 8000), null);
end;

create view postbox_reject (id, attempt, error) as select null, null, null where 0;
create trigger postbox_reject instead of insert on postbox_reject begin
  insert into postbox_report values (cast(new.id as integer), cast(new.attempt as integer), 'rejected',
                                     substr(coalesce(new.error, 'no error was given'), 1, 8000), null);
end;

create view postbox_defer (id, attempt, seconds) as select null, null, null where 0;
create trigger postbox_defer instead of insert on postbox_defer begin
  insert into postbox_report
  values (cast(new.id as integer), cast(new.attempt as integer), 'deferred', null,
          case when new.seconds = cast(new.seconds as real) then cast(new.seconds as real) end);
end;
