select json_build_object(
  'routing_key', encode(q.routing_key, 'escape'), 'headers', q.headers::json, 'properties', q.properties::json,
  'payload_bytes', octet_length(q.payload), 'history', json_build_array()),
  substring(q.payload for $2), q.raw_properties
from postbox.quarantine q
where q.id = $1
