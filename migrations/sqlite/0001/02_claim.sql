-- next, claim and complete. Each verb is a view with a trigger. A rollback leaves no trace here, so postbox_next
-- commits the attempt first. The sidecar rewrites the trigger that refuses an unknown inbox, and lists the known ones.

create view postbox_next (inbox, max_rows, ticket) as select null, null, null where 0;
create trigger postbox_next instead of insert on postbox_next begin
  select raise(abort, 'postbox_next needs a ticket: any fresh text') where new.ticket is null;
  select raise(abort, 'postbox_next needs a max_rows of at least 1') where cast(new.max_rows as integer) < 1;
  update postbox_unfinished set ticket = null
  where id in (select id from postbox_unfinished indexed by postbox_tickets where ticket = new.ticket);

  -- A retry goes alone, and takes turns with new messages.
  update postbox_unfinished
  set state = 'taken', due_at = (select ms + 1000 from postbox_now), ticket = new.ticket, takes = takes + 1, swept = 0
  where id in (
    select (select u.id from postbox_unfinished u indexed by postbox_due
            where u.inbox_id = i.id and u.state = 'waiting' and u.due_at <= (select ms from postbox_now)
            order by u.due_at limit 1)
    from postbox_inboxes i
    where i.name = new.inbox and not i.paused and not (i.retried_last and exists (
      select 1 from postbox_unfinished r indexed by postbox_due where r.inbox_id = i.id and r.state = 'ready')));
  update postbox_inboxes set retried_last = not retried_last where name = new.inbox and retried_last <> changes();

  update postbox_unfinished
  set state = 'taken', due_at = (select ms + 1000 from postbox_now), ticket = new.ticket, takes = takes + 1, swept = 0
  where id in (
    select id from postbox_unfinished indexed by postbox_due
    where inbox_id = (select id from postbox_inboxes where name = new.inbox and not paused and not retried_last)
      and state = 'ready'
    order by due_at, id limit min(cast(coalesce(new.max_rows, 1) as integer), 10000));
end;

-- A cascade fires only while foreign keys are enforced. A trigger may not read the pragma under trusted_schema = OFF.
create table postbox_probe (flip integer unique, echo integer references postbox_probe (flip) on update cascade);
insert into postbox_probe values (0, 0);

create view postbox_claim (ticket) as select null where 0;
create trigger postbox_claim instead of insert on postbox_claim
when exists (select 1 from postbox_unfinished indexed by postbox_tickets where ticket = new.ticket) begin
  update postbox_probe set flip = 1 - flip;
  select raise(abort, 'postbox needs PRAGMA foreign_keys = ON, which stops a commit without postbox_complete')
  from postbox_probe where flip <> echo;
  -- The sweep may have taken a slow worker for gone.
  delete from postbox_attempts where rowid in (
    select a.rowid from postbox_unfinished u indexed by postbox_tickets
    cross join postbox_attempts a on a.id = u.id and a.n = u.takes where u.ticket = new.ticket and u.swept);
  update postbox_unfinished set claimed = 1, ticket = null
  where id in (select id from postbox_unfinished indexed by postbox_tickets where ticket = new.ticket);
end;

create view postbox_claimed as
select m.id, u.attempts + 1 - u.swept as attempt, nullif(m.tenant, '') as tenant, nullif(m.source, '') as source,
       m.message_id, nullif(m.revision, '') as revision, m.ordering_key, m.message_type, m.content_type, m.routing_key,
       m.headers, m.properties, m.payload,
       case when m.form > 0 then cast(coalesce(m.body, m.payload) as text) end as payload_text,
       case when m.form > 1 then cast(coalesce(m.body, m.payload) as text) end as payload_json,
       strftime('%Y-%m-%d %H:%M:%f', m.received_at / 1e3, 'unixepoch') as received_at
from postbox_unfinished u indexed by postbox_claims cross join postbox_messages m on m.id = u.id
where u.claimed = 1 order by u.id;

create view postbox_complete (id) as select null where 0;
create trigger postbox_complete instead of insert on postbox_complete begin
  select raise(abort, 'cannot complete: this transaction has not claimed it, or has completed it already')
  where not exists (select 1 from postbox_unfinished where id = new.id and claimed);
  insert into postbox_outcomes (inbox_id, at, outcome, id, attempt)
  select inbox_id, (select ms from postbox_now), 'done', id, attempts + 1 - swept
  from postbox_unfinished where id = new.id;
  update postbox_unfinished set state = 'ready', due_at = (select ms from postbox_now) where id = (
    select (select h.id from postbox_unfinished h indexed by postbox_lanes
            where h.inbox_id = u.inbox_id and h.lane = u.lane and h.turn > u.turn order by h.turn limit 1)
    from postbox_unfinished u where u.id = new.id and u.lane is not null);
  delete from postbox_unfinished where id = new.id;
end;

create trigger postbox_known_inbox instead of insert on postbox_next begin
  select raise(abort, 'no such inbox; known inboxes: none');
end;
