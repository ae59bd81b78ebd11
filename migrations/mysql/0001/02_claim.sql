-- next, claim and complete.
--
-- A rollback leaves no trace here, so postbox_next commits the attempt first. It does all the searching, under READ
-- COMMITTED. The business transaction then locks only its own rows, by primary key, and appends to two tables, so it
-- takes no gap locks at any isolation level. A search is a plain read, and what it finds is then locked by primary key:
-- a locking search would also lock the index entry after its range. MariaDB skips a comment that starts with !80000,
-- and MySQL one that starts with M!.

delimiter //

drop procedure if exists postbox_require_transaction //
create procedure postbox_require_transaction()
begin
  declare exit handler for 1305 signal sqlstate '25000'
    set message_text = 'postbox: claim, change and complete in one transaction, not in autocommit';
  savepoint postbox_probe;
  release savepoint postbox_probe;
end //

-- A claim lowers the session's wait_timeout to claim_timeout.
drop procedure if exists postbox_restore_timeout //
create procedure postbox_restore_timeout()
begin
  if @postbox_wait_timeout is not null then
    set session wait_timeout = cast(@postbox_wait_timeout as unsigned);
    set @postbox_wait_timeout = null, @postbox_held = null;
  end if;
end //

-- Narrows a JSON array of ids to those that are in this state, due, and not locked, and locks them. None: NULL.
drop procedure if exists postbox_lock //
create procedure postbox_lock(inout ids longtext character set utf8mb4, wanted varbinary(8), most bigint, due_by bigint)
  select json_arrayagg(l.id) into ids from (
    select u.id from json_table(ids, '$[*]' columns (id bigint path '$')) t
    straight_join postbox_unfinished u force index (primary) on u.id = t.id
    where u.state = wanted and (due_by is null or u.due_at <= due_by)
    limit most for update /*!80000 of u */ skip locked) l //

-- Locks the first rows in a state that other workers are not taking at the same moment.
drop procedure if exists postbox_find //
create procedure postbox_find(
  out ids longtext character set utf8mb4, box int, wanted varbinary(8), most bigint, due_by bigint)
begin
  declare width bigint default 2 * most + 6;
  declare found bigint;
  widen: loop
    select json_arrayagg(c.id), count(*) into ids, found from (
      select id from postbox_unfinished force index (postbox_due)
      where inbox_id = box and state = wanted and due_at <= due_by order by due_at, id limit width) c;
    if found > 0 then
      call postbox_lock(ids, wanted, most, due_by);
    end if;
    if ids is not null or found < width or width > 30000 then
      leave widen;
    end if;
    set width = width * 4;
  end loop;
end //

-- Gives each vacated key to its next message.
drop procedure if exists postbox_pass_keys //
create procedure postbox_pass_keys(box int, marks longtext character set utf8mb4, clock bigint)
begin
  declare heads longtext character set utf8mb4;
  select json_arrayagg(l.n) into marks from (
    select v.n from json_table(marks, '$[*]' columns (n bigint path '$')) t
    straight_join postbox_vacated v force index (primary) on v.n = t.n
    limit 2000 for update /*!80000 of v */ skip locked) l;
  select json_arrayagg((
    select if(h.state = 'held', h.id, null) from postbox_unfinished h force index (postbox_lanes)
    where h.inbox_id = box and h.lane = v.lane order by h.lane, h.turn limit 1))
  into heads from json_table(marks, '$[*]' columns (n bigint path '$')) t
  straight_join postbox_vacated v force index (primary) on v.n = t.n;
  call postbox_lock(heads, 'held', 2000, null);
  update json_table(heads, '$[*]' columns (id bigint path '$')) t
  straight_join postbox_unfinished u force index (primary) on u.id = t.id set u.state = 'ready', u.due_at = clock;
  update json_table(marks, '$[*]' columns (n bigint path '$')) t
  straight_join postbox_vacated v force index (primary) on v.n = t.n set v.seen = true;
end //

drop procedure if exists postbox_next //
create procedure postbox_next(wanted varbinary(255), max_rows bigint)
begin
  declare box int;
  declare is_paused bool;
  declare timeout_ms, retry bigint;
  declare ids, problem longtext character set utf8mb4;
  declare nonce bigint default floor(rand() * 4e15);
  declare clock bigint default timestampdiff(microsecond, '1970-01-01', utc_timestamp(3)) div 1000;
  declare exit handler for 1568 signal sqlstate '25001'
    set message_text = 'postbox_next commits: call it before the transaction begins';

  set transaction isolation level read committed;  -- inside a transaction this fails, and so commits nothing
  begin
    declare exit handler for sqlexception begin rollback and no chain; resignal; end;
    declare continue handler for not found begin end;
    start transaction;
    call postbox_restore_timeout();
    select i.id, i.paused, i.claim_timeout_ms, (
      select 1 from postbox_unfinished u force index (postbox_due)
      where u.inbox_id = i.id and u.state = 'waiting' and u.due_at <= clock limit 1)
    into box, is_paused, timeout_ms, retry from postbox_inboxes i where i.name = wanted;
    if box is null then
      select left(convert(concat('no inbox ', quote(wanted), '; known inboxes: ',
                                 coalesce(group_concat(name order by name separator ', '), 'none')) using utf8mb4), 128)
      into problem from postbox_inboxes;
      signal sqlstate '45000' set message_text = problem;
    elseif max_rows is null or max_rows < 1 then
      signal sqlstate '22023' set message_text = 'postbox_next needs a max_rows of at least 1';
    end if;
    set max_rows = least(max_rows, 10000);

    if not is_paused then
      select json_arrayagg(v.n) into ids from (
        select n from postbox_vacated force index (postbox_vacated_order) where inbox_id = box and seen = 0
        order by n limit 2000) v;
      if ids is not null then
        call postbox_pass_keys(box, ids, clock);
      end if;
      -- A retry goes alone, and takes turns with new messages.
      set ids = null;
      if @postbox_retried then
        call postbox_find(ids, box, 'ready', max_rows, ~0 >> 1);
      end if;
      set @postbox_retried = false;
      if ids is null and retry then
        call postbox_find(ids, box, 'waiting', 1, clock);
        set @postbox_retried = ids is not null;
      end if;
      if ids is null then
        call postbox_find(ids, box, 'ready', max_rows, ~0 >> 1);
      end if;
      if ids is not null then
        update json_table(ids, '$[*]' columns (id bigint path '$')) t
        straight_join postbox_unfinished u force index (primary) on u.id = t.id
        set u.state = 'taken', u.due_at = clock + 1000, u.ticket = nonce, u.takes = u.takes + 1, u.swept = false;
      end if;
    end if;
    commit and no chain no release;
  end;
  select concat('[', nonce, ',', clock, ',', timeout_ms, ',', ids, ']') as ticket;
end //

-- No check can run at commit. Instead the claim leaves its rows in a state that the sweep takes for dead, and only
-- complete undoes that: what is committed without it waits for an operator, and is never handled twice.
drop procedure if exists postbox_claim //
create procedure postbox_claim(given longtext character set utf8mb4)
begin
  declare nonce bigint default json_extract(given, '$[0]');
  declare seconds bigint default ceil(json_extract(given, '$[2]') / 1000);
  declare overdue_at bigint default json_extract(given, '$[1]') + 1000;
  declare ids longtext character set utf8mb4 default json_extract(given, '$[3]');
  declare claimed bigint;
  call postbox_require_transaction();
  if timestampdiff(microsecond, '1970-01-01', utc_timestamp(3)) div 1000 >= overdue_at then
    -- Other workers may have some by now. Locking those would wait for them, or lock the gap that they have left.
    select json_arrayagg(u.id) into ids from json_table(ids, '$[*]' columns (id bigint path '$')) t
    straight_join postbox_unfinished u force index (primary) on u.id = t.id where u.ticket = nonce;
  end if;
  update json_table(ids, '$[*]' columns (id bigint path '$')) t
  straight_join postbox_unfinished u force index (primary) on u.id = t.id
  set u.state = 'claimed', u.claimed_by = connection_id()
  where u.ticket = nonce and u.state <> 'claimed';
  set claimed = row_count();
  if timestampdiff(microsecond, '1970-01-01', utc_timestamp(3)) div 1000 >= overdue_at then
    -- The sweep may have taken a slow worker for gone.
    delete a from json_table(ids, '$[*]' columns (id bigint path '$')) t
    straight_join postbox_unfinished u force index (primary) on u.id = t.id and u.ticket = nonce and u.swept
    straight_join postbox_attempts a force index (primary) on a.id = u.id and a.n = u.takes;
  end if;
  if claimed > 0 then
    set @postbox_held = coalesce(@postbox_held, 0) + claimed,
        @postbox_wait_timeout = coalesce(@postbox_wait_timeout, @@session.wait_timeout);
    set session wait_timeout = least(seconds, cast(@@session.wait_timeout as signed));
  end if;

  select m.id, u.attempts + 1 - u.swept as attempt, convert(nullif(m.tenant, '') using utf8mb4) as tenant,
         convert(nullif(m.source, '') using utf8mb4) as source, convert(m.message_id using utf8mb4) as message_id,
         convert(nullif(m.revision, '') using utf8mb4) as revision,
         convert(m.ordering_key using utf8mb4) as ordering_key, convert(m.message_type using utf8mb4) as message_type,
         convert(m.content_type using utf8mb4) as content_type, convert(m.routing_key using utf8mb4) as routing_key,
         convert(m.headers using utf8mb4) as headers, convert(m.properties using utf8mb4) as properties, m.payload,
         convert(if(m.form > 0, coalesce(m.body, m.payload), null) using utf8mb4) as payload_text,
         convert(if(m.form > 1, coalesce(m.body, m.payload), null) using utf8mb4) as payload_json,
         timestampadd(microsecond, m.received_at * 1000, cast('1970-01-01' as datetime(3))) as received_at
  from json_table(ids, '$[*]' columns (id bigint path '$')) t
  straight_join postbox_unfinished u force index (primary) on u.id = t.id and u.ticket = nonce
  straight_join postbox_messages m force index (primary) on m.id = u.id
  -- A plain read could use a snapshot that is older than the message.
  where claimed > 0 /*!80000 for share of u, m */ /*M! lock in share mode */;
end //

-- `ids` is a JSON array.
drop procedure if exists postbox_complete_all //
create procedure postbox_complete_all(ids longtext character set utf8mb4)
begin
  declare own, keyed bigint;
  call postbox_require_transaction();
  select count(distinct u.id), count(u.lane) into own, keyed from json_table(ids, '$[*]' columns (id bigint path '$')) t
  straight_join postbox_unfinished u force index (primary) on u.id = t.id
  where u.state = 'claimed' and u.claimed_by = connection_id();
  if own <> json_length(ids) then
    signal sqlstate '55000'
      set message_text = 'cannot complete: this transaction has not claimed it, or has completed it already';
  elseif own > 0 then
    insert into postbox_outcomes (inbox_id, at, outcome, id, attempt)
    select u.inbox_id, timestampdiff(microsecond, '1970-01-01', utc_timestamp(3)) div 1000, 'done', u.id,
           u.attempts + 1 - u.swept
    from json_table(ids, '$[*]' columns (id bigint path '$')) t
    straight_join postbox_unfinished u force index (primary) on u.id = t.id;
    if keyed > 0 then
      insert into postbox_vacated (inbox_id, lane)
      select u.inbox_id, u.lane from json_table(ids, '$[*]' columns (id bigint path '$')) t
      straight_join postbox_unfinished u force index (primary) on u.id = t.id where u.lane is not null;
    end if;
    delete u from json_table(ids, '$[*]' columns (id bigint path '$')) t
    straight_join postbox_unfinished u force index (primary) on u.id = t.id;
    set @postbox_held = @postbox_held - own;
    if @postbox_held <= 0 then
      call postbox_restore_timeout();
    end if;
  end if;
end //

drop procedure if exists postbox_complete //
create procedure postbox_complete(id bigint) call postbox_complete_all(json_array(id)) //

delimiter ;
