select json_build_object(
  'routing_key', m.routing_key, 'headers', m.headers::json, 'properties', m.properties::json,
  'payload_bytes', octet_length(coalesce(m.body, m.payload)),
  -- A message is finished soon after it arrives, as a rule, so the search starts there, and is bounded.
  'finished_at', case when u.id is null then coalesce(
    (select f.times[array_position(f.ids, m.id)]
     from (values (true), (false)) s (stripped), lateral (
       select * from postbox.finished f
       where f.inbox_id = m.inbox_id and f.stripped = s.stripped and f.since >= m.received_at
       order by f.since limit 10000) f
     where m.id = any (f.ids) limit 1),
    (select o.at from postbox.outcomes o where o.inbox_id = m.inbox_id and o.at >= m.received_at and m.id = any (o.ids)
     limit 1)) end,
  'behind', (
    select json_build_object('id', h.id, 'state', h.state,
                             'message_id', (select b.message_id from postbox.messages b where b.id = h.id))
    from (select * from postbox.line(u.inbox_id, u.lane, 0) order by place limit 1) h
    where u.state = 'held' and h.state <> 'held'),
  'history', (
    select coalesce(json_agg(a), '[]') from (
      select attempt, at, outcome, error from postbox.attempts a where a.id = m.id order by a.n desc limit 100) a)),
  substring(coalesce(m.body, m.payload) for $2), null::bytea
from postbox.messages m left join postbox.unfinished u on u.id = m.id
where m.id = $1
