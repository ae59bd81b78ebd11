-- send, send_bytes and plain INSERT. One trigger checks all three, and none of them notifies: NOTIFY would take a
-- cluster-wide lock in the application's commit.

create function postbox.check_outgoing() returns trigger language plpgsql as $$
declare
  parsed json;
  name   text;
begin
  if not exists (select from postbox.outboxes o where o.name = new.outbox) then
    raise exception 'no outbox %; known outboxes: %', quote_nullable(new.outbox),
      coalesce((select string_agg(o.name, ', ' order by o.name) from postbox.outboxes o), 'none')
      using errcode = 'undefined_object', hint = 'A sidecar registers its outboxes when it starts.';
  end if;

  new.message_id := coalesce(nullif(new.message_id, ''), gen_random_uuid()::text);
  new.content_type := coalesce(nullif(new.content_type, ''),
    case when new.payload is null then 'application/octet-stream' else 'application/json' end);
  -- Some ORMs write '' for a value that is not set.
  if '' in (new.ordering_key, new.tenant, new.routing_key, new.message_type, new.correlation_id) then
    select nullif(new.ordering_key, ''), nullif(new.tenant, ''), nullif(new.routing_key, ''),
           nullif(new.message_type, ''), nullif(new.correlation_id, '')
    into new.ordering_key, new.tenant, new.routing_key, new.message_type, new.correlation_id;
  end if;
  new.created_at := clock_timestamp();
  new.due_at := greatest(new.deliver_at, new.created_at);
  new.state := case when new.deliver_at is null then 'ready' else 'waiting' end;
  new.attempts := 0;
  new.lane := null;

  if (new.payload is null) = (new.payload_bytes is null) then
    raise exception 'a message needs one payload: text in payload, or bytes in payload_bytes'
      using errcode = 'invalid_parameter_value';
  elsif greatest(octet_length(new.message_id), octet_length(new.ordering_key), octet_length(new.tenant),
                 octet_length(new.message_type), octet_length(new.routing_key), octet_length(new.content_type),
                 octet_length(new.correlation_id)) > 255 then
    select f.name into name
    from (values ('message_id', new.message_id), ('ordering_key', new.ordering_key), ('tenant', new.tenant),
                 ('message_type', new.message_type), ('routing_key', new.routing_key),
                 ('content_type', new.content_type), ('correlation_id', new.correlation_id)) f (name, value)
    where octet_length(f.value) > 255;
    raise exception '% is longer than 255 bytes', name using errcode = 'string_data_right_truncation';
  elsif new.deliver_at is not null and (new.ordering_key is not null or not isfinite(new.deliver_at)) then
    raise exception 'deliver_at must be a finite time, and cannot be combined with ordering_key'
      using errcode = 'invalid_parameter_value', hint = 'A delayed message would hold back its whole key.';
  end if;

  if new.headers is not null then
    new.headers := nullif(new.headers, 'null');
    if jsonb_typeof(new.headers) <> 'object' then
      raise exception 'headers must be a JSON object, not %', jsonb_typeof(new.headers)
        using errcode = 'invalid_parameter_value';
    elsif exists (select from jsonb_object_keys(new.headers) k where octet_length(k) > 255) then
      raise exception 'a header name is longer than 255 bytes' using errcode = 'string_data_right_truncation';
    end if;
  end if;

  if new.content_type = 'application/json' or new.content_type ~* '^[^;]*[/+]json\s*(;|$)' then
    parsed := new.payload::json;  -- raises, and names the bad token
  end if;
  return new;
end $$;
create trigger check_outgoing before insert on postbox.outbox for each row execute function postbox.check_outgoing();

-- `headers` is polymorphic so that text, json and jsonb all pass without a cast.
do $$
declare
  variant record;
begin
  for variant in select * from (values
    ('send', 'text', 'payload', 'text', 'application/json'),
    ('send', 'json', 'payload', 'text', 'application/json'),
    ('send', 'jsonb', 'payload', 'text', 'application/json'),
    ('send_bytes', 'bytea', 'payload_bytes', 'bytea', 'application/octet-stream')
  ) v (name, takes, into_column, column_type, content_type)
  loop
    execute format($define$
      create function postbox.%I(
        outbox text, payload %s, ordering_key text default null, message_id text default null,
        tenant text default null, message_type text default null, routing_key text default null,
        headers anycompatible default null::text, content_type text default %L, correlation_id text default null,
        deliver_at timestamptz default null)
      returns text language plpgsql as $body$
      declare
        sent text;
      begin
        insert into postbox.outbox as o (outbox, %I, ordering_key, message_id, tenant, message_type, routing_key,
                                         headers, content_type, correlation_id, deliver_at)
        values (outbox, payload::%s, ordering_key, message_id, tenant, message_type, routing_key,
                headers::jsonb, content_type, correlation_id, deliver_at)
        returning o.message_id into sent;
        return sent;
      end $body$ $define$,
      variant.name, variant.takes, variant.content_type, variant.into_column, variant.column_type);
  end loop;
end $$;
