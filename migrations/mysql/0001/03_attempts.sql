-- fail, reject and defer: a worker's report on an attempt that it has rolled back, before or after the sweep has
-- counted that attempt. Outside a transaction it commits by itself.

delimiter //

drop procedure if exists postbox_report //
create procedure postbox_report(
  message bigint, tried bigint, verdict varbinary(9), why longtext character set utf8mb4, seconds double)
begin
  declare inside, in_time, counted, is_dead bool default false;
  declare box, entry int;
  declare was varbinary(8);
  declare holder bigint unsigned;
  declare clock bigint default timestampdiff(microsecond, '1970-01-01', utc_timestamp(3)) div 1000;
  declare continue handler for 1568 set inside = true;

  if message is null or tried is null then
    signal sqlstate '22004' set message_text = 'pass the id and the attempt that claim returned';
  elseif verdict = 'deferred' and (seconds between 0 and 315360000) is not true then
    signal sqlstate '22023' set message_text = 'defer needs from 0 seconds to 10 years';
  end if;
  set why = left(coalesce(why, 'no error was given'), 8000);
  set transaction isolation level read committed;
  begin
    declare exit handler for sqlexception begin
      if not inside then rollback and no chain; end if;
      resignal;
    end;
    declare continue handler for not found begin end;
    if not inside then
      start transaction;
    end if;
    -- A plain read first, so that a late report waits for no later attempt.
    select state, claimed_by, state = 'taken' and attempts + 1 = tried or swept and attempts = tried
    into was, holder, in_time from postbox_unfinished where id = message;
    if was is null and inside then
      select 'claimed', connection_id() into was, holder from postbox_outcomes o
      where o.id = message and o.attempt = tried and o.outcome = 'done' limit 1;
    end if;
    if was = 'claimed' and holder = connection_id() then
      signal sqlstate '25001'
        set message_text = 'roll back first: this transaction still holds the claim, and half a change would commit';
    end if;
    call postbox_restore_timeout();
    if in_time then
      set in_time = false;
      select inbox_id, takes, state, swept,
             state = 'taken' and attempts + 1 = tried or swept and attempts = tried and state <> 'claimed'
      into box, entry, was, counted, in_time from postbox_unfinished where id = message for update;
    end if;

    if in_time then
      select verdict = 'rejected' or verdict = 'failed' and tried >= max_attempts into is_dead
      from postbox_inboxes where id = box;
      if verdict = 'failed' then
        select wait_ms / 1000 into seconds from postbox_schedule where inbox_id = box and attempt <= tried
        order by attempt desc limit 1;
      end if;
      update postbox_unfinished
      set state = if(is_dead, 'dead', 'waiting'), due_at = clock + if(is_dead, 0, ceil(seconds * 1000)),
          attempts = tried - (verdict = 'deferred'), swept = false, ticket = null, error = if(is_dead, why, null)
      where id = message;
      if counted then
        delete from postbox_attempts where id = message and n = entry;
      end if;
      if verdict <> 'deferred' then
        insert into postbox_attempts values (message, entry, clock, tried, verdict, why);
      end if;
      if if(counted, is_dead and was <> 'dead', verdict <> 'deferred') then
        insert into postbox_outcomes (inbox_id, at, outcome, id)
        values (box, clock, if(is_dead, 'dead', 'retried'), message);
      end if;
    elseif verdict <> 'deferred' then
      -- Even a late report explains the attempt that the sweep recorded.
      select max(n) into entry from postbox_attempts where id = message and attempt = tried;
      if entry is not null then
        update postbox_attempts set outcome = 'failed', error = why
        where id = message and n = entry and outcome = 'abandoned';
      end if;
    end if;
    if not inside then
      commit and no chain no release;
    end if;
  end;
  select in_time;
end //

drop procedure if exists postbox_fail //
create procedure postbox_fail(id bigint, attempt bigint, error longtext character set utf8mb4)
  call postbox_report(id, attempt, 'failed', error, null) //

drop procedure if exists postbox_reject //
create procedure postbox_reject(id bigint, attempt bigint, error longtext character set utf8mb4)
  call postbox_report(id, attempt, 'rejected', error, null) //

drop procedure if exists postbox_defer //
create procedure postbox_defer(id bigint, attempt bigint, seconds double)
  call postbox_report(id, attempt, 'deferred', null, seconds) //

delimiter ;
