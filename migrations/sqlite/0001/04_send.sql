-- send, send_bytes and plain INSERT. One trigger checks all three. The sidecar rewrites the one that refuses an
-- unknown outbox, and lists the known ones.

create trigger postbox_check_outgoing before insert on postbox_outbox begin
  select case
    when (new.payload is null) = (new.payload_bytes is null)
      then raise(abort, 'a message needs one payload: text in payload, or bytes in payload_bytes')
    when length(cast(new.message_id as blob)) > 255 then raise(abort, 'message_id is longer than 255 bytes')
    when length(cast(new.ordering_key as blob)) > 255 then raise(abort, 'ordering_key is longer than 255 bytes')
    when length(cast(new.tenant as blob)) > 255 then raise(abort, 'tenant is longer than 255 bytes')
    when length(cast(new.message_type as blob)) > 255 then raise(abort, 'message_type is longer than 255 bytes')
    when length(cast(new.routing_key as blob)) > 255 then raise(abort, 'routing_key is longer than 255 bytes')
    when length(cast(new.content_type as blob)) > 255 then raise(abort, 'content_type is longer than 255 bytes')
    when length(cast(new.correlation_id as blob)) > 255 then raise(abort, 'correlation_id is longer than 255 bytes')
    when new.deliver_at is not null and julianday(new.deliver_at) is null
      then raise(abort, 'deliver_at must be a time such as 2030-01-31 09:00:00, in UTC or with an offset')
    when new.deliver_at is not null and new.ordering_key <> ''
      then raise(abort, 'deliver_at cannot be combined with ordering_key')
    when new.payload is not null and (
           coalesce(new.content_type, '') = '' or lower(new.content_type) || ';' glob '*[/+]json;*')
         and not json_valid(cast(new.payload as text))
      then raise(abort, 'the payload is not JSON, as its content type says')
    when new.headers is null then null
    when case when json_valid(cast(new.headers as text))
              then json_type(cast(new.headers as text)) not in ('object', 'null') else 1 end
      then raise(abort, 'headers must be a JSON object')
    when exists (select 1 from json_each(cast(new.headers as text)) where length(cast(key as blob)) > 255)
      then raise(abort, 'a header name is longer than 255 bytes')
  end;
end;

create trigger postbox_schedule_outgoing after insert on postbox_outbox when new.deliver_at is not null begin
  update postbox_outbox
  set state = 'waiting', due_at = cast((julianday(new.deliver_at) - 2440587.5) * 86400000 + 0.5 as integer)
  where id = new.id;
end;

create view postbox_send (outbox, payload, ordering_key, message_id, tenant, message_type, routing_key, headers,
                          content_type, correlation_id, deliver_at)
as select null, null, null, null, null, null, null, null, null, null, null where 0;
create trigger postbox_send instead of insert on postbox_send begin
  insert into postbox_outbox (outbox, payload, ordering_key, tenant, message_type, routing_key, headers, content_type,
                              correlation_id, deliver_at, message_id)
  values (new.outbox, new.payload, new.ordering_key, new.tenant, new.message_type, new.routing_key, new.headers,
          new.content_type, new.correlation_id, new.deliver_at,
          coalesce(nullif(new.message_id, ''), (select id from postbox_uuid)));
end;

create view postbox_send_bytes as select * from postbox_send;
create trigger postbox_send_bytes instead of insert on postbox_send_bytes begin
  insert into postbox_outbox (outbox, payload_bytes, ordering_key, tenant, message_type, routing_key, headers,
                              content_type, correlation_id, deliver_at, message_id)
  values (new.outbox, new.payload, new.ordering_key, new.tenant, new.message_type, new.routing_key, new.headers,
          new.content_type, new.correlation_id, new.deliver_at,
          coalesce(nullif(new.message_id, ''), (select id from postbox_uuid)));
end;

create view postbox_uuid (id) as
select lower(hex(randomblob(4)) || '-' || hex(randomblob(2)) || '-4' || substr(hex(randomblob(2)), 2) || '-8'
             || substr(hex(randomblob(2)), 2) || '-' || hex(randomblob(6)));

create trigger postbox_known_outbox before insert on postbox_outbox begin
  select raise(abort, 'no such outbox; known outboxes: none');
end;
