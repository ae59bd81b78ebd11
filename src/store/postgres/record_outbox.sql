select json_build_object(
  'routing_key', o.routing_key, 'headers', o.headers,
  'properties', json_strip_nulls(json_build_object('content_type', o.content_type, 'correlation_id', o.correlation_id)),
  'payload_bytes', coalesce(octet_length(o.payload), octet_length(o.payload_bytes)),
  'behind', (
    select json_build_object('id', h.id, 'state', h.state, 'message_id', h.message_id) from postbox.outbox h
    where o.state = 'held' and h.outbox = o.outbox and h.lane = o.lane and (h.state = 'held') = false limit 1),
  'history', json_build_array()),
  substring(coalesce(o.payload_bytes, convert_to(left(o.payload, $2), 'UTF8')) for $2), null::bytea
from postbox.outbox o
where o.id = $1
