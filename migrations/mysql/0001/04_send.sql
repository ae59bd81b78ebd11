-- send and send_bytes. A procedure has no named or optional arguments, so those come as one JSON object.

delimiter //

drop procedure if exists postbox_enqueue //
create procedure postbox_enqueue(
  box varbinary(255), words longtext character set utf8mb4, bytes longblob, options longtext character set utf8mb4)
begin
  declare sent, given_headers, problem longtext character set utf8mb4;
  if not exists (select 1 from postbox_outboxes where name = box lock in share mode) then
    select left(convert(concat('no outbox ', quote(box), '; known outboxes: ',
                               coalesce(group_concat(name order by name separator ', '), 'none')) using utf8mb4), 128)
    into problem from postbox_outboxes;
    signal sqlstate '45000' set message_text = problem;
  end if;

  if options is null then
    set sent = uuid();
    insert into postbox_outbox (outbox, payload, payload_bytes, message_id) values (box, words, bytes, sent);
  else
    set problem = json_keys(json_remove(options, '$.ordering_key', '$.message_id', '$.tenant', '$.message_type',
      '$.routing_key', '$.headers', '$.content_type', '$.correlation_id', '$.deliver_at'));
    if problem is null or problem <> '[]' then
      set problem = left(coalesce(concat('postbox_send has no option ', problem),
                                  'the options of postbox_send must be a JSON object, or NULL'), 128);
      signal sqlstate '22023' set message_text = problem;
    end if;
    set sent = json_unquote(nullif(concat(json_extract(options, '$.message_id')), 'null')),
        given_headers = json_unquote(json_extract(options, '$.headers'));
    if sent is null or length(sent) = 0 then
      set sent = uuid();
    end if;
    if json_unquote(json_extract(options, '$.deliver_at')) regexp ':.*[-+Z]' then  -- MySQL would make it local time
      signal sqlstate '22007' set message_text = 'give deliver_at in UTC, without an offset or a Z';
    end if;
    if json_valid(given_headers) then
      if exists (select 1 from json_table(json_keys(given_headers), '$[*]'
                   columns (name longtext character set utf8mb4 path '$')) k where length(k.name) > 255) then
        signal sqlstate '22001' set message_text = 'a header name is longer than 255 bytes';
      end if;
    end if;
    insert into postbox_outbox (outbox, payload, payload_bytes, message_id, headers, ordering_key, tenant,
                                message_type, routing_key, content_type, correlation_id, deliver_at)
    -- JSON_VALUE would turn a value that is too long into NULL.
    values (box, words, bytes, left(sent, 256), given_headers,
            left(json_unquote(nullif(concat(json_extract(options, '$.ordering_key')), 'null')), 256),
            left(json_unquote(nullif(concat(json_extract(options, '$.tenant')), 'null')), 256),
            left(json_unquote(nullif(concat(json_extract(options, '$.message_type')), 'null')), 256),
            left(json_unquote(nullif(concat(json_extract(options, '$.routing_key')), 'null')), 256),
            left(json_unquote(nullif(concat(json_extract(options, '$.content_type')), 'null')), 256),
            left(json_unquote(nullif(concat(json_extract(options, '$.correlation_id')), 'null')), 256),
            json_unquote(nullif(concat(json_extract(options, '$.deliver_at')), 'null')));
  end if;
  select sent as message_id;
end //

drop procedure if exists postbox_send //
create procedure postbox_send(
  outbox varbinary(255), payload longtext character set utf8mb4, options longtext character set utf8mb4)
  call postbox_enqueue(outbox, payload, null, options) //

drop procedure if exists postbox_send_bytes //
create procedure postbox_send_bytes(outbox varbinary(255), payload longblob, options longtext character set utf8mb4)
  call postbox_enqueue(outbox, null, payload, options) //

delimiter ;
