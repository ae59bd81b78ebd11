-- Tables. All are private except postbox_outbox, which takes plain INSERTs. Read the others through the views.
--
-- DDL commits as it goes, so every statement can be run again. Whatever is compared is binary, because the text
-- collations ignore letter case or trailing spaces. Times are Unix milliseconds.

create table if not exists postbox_migrations (
  version         int primary key,
  compatible_from int not null  -- a binary that knows at least this version works on it, as in a rolling upgrade
) engine = InnoDB;

-- Who runs, and what each may do alone. A lease lasts as long as its holder's row here.
create table if not exists postbox_sidecars (
  id         varbinary(32) primary key,
  host       varbinary(255) not null,
  expires_at bigint not null
) engine = InnoDB;

create table if not exists postbox_leases (
  name   varbinary(255) primary key,
  holder varbinary(32) not null
) engine = InnoDB;

-- The policy columns are written by the sidecar, from its config.
create table if not exists postbox_inboxes (
  id                int auto_increment primary key,
  name              varbinary(128) not null unique,
  selectors         mediumblob not null,
  selectors_version int not null default 1,  -- a batch identified under another version is refused
  max_attempts      int not null default 1,
  dead_holds_key    boolean not null default true,
  claim_timeout_ms  bigint not null default 0,
  keep_payloads_ms  bigint not null default 0,
  keep_ids_ms       bigint not null default 0,
  max_pending       bigint not null default 1,
  paused            boolean not null default false
) engine = InnoDB;

-- The wait after each attempt. The last one repeats.
create table if not exists postbox_schedule (
  inbox_id int not null,
  attempt  int not null,
  wait_ms  bigint not null,
  primary key (inbox_id, attempt)
) engine = InnoDB;

-- Totals. The lock on a row is the inbox's intake lock, so no application may read it.
create table if not exists postbox_tallies (
  inbox_id   int primary key,
  writes     bigint not null default 0,
  accepted   bigint not null default 0,
  done       bigint not null default 0,
  discarded  bigint not null default 0,
  look_first int not null default 0  -- 1: the last batch had repeats; 2: an identity has had a second edition
) engine = InnoDB;

-- One row per accepted event. Its identity index is the duplicate guard.
create table if not exists postbox_messages (
  id               bigint auto_increment primary key,
  received_at      bigint not null,
  inbox_id         int not null,
  edition          int not null,             -- above 0: a conflict that an operator admitted as a new event
  fingerprint_rule int not null,             -- fingerprints compare only under one rule
  form             tinyint not null,         -- what the body can be read as: 0 bytes, 1 text, 2 JSON
  discarded        boolean not null default false,
  message_id       varbinary(255) not null,
  tenant           varbinary(255) not null,  -- an absent part is '', so that the index compares it
  source           varbinary(255) not null,
  revision         varbinary(255) not null,
  fingerprint      binary(16) not null,
  ordering_key     varbinary(255),
  message_type     varbinary(255),
  content_type     varbinary(255),
  routing_key      varbinary(1020),
  headers          longblob,
  properties       blob,
  body             longblob,                 -- the decoded payload, where it differs
  payload          longblob,                 -- as sent; null after keep_payloads
  unique postbox_identity (message_id, inbox_id, tenant, source, revision, edition)
) engine = InnoDB row_format = dynamic;

-- One row per message that is not done:
--   ready    can be taken, with others, in order of due_at
--   waiting  can be taken from due_at, alone
--   held     is behind an earlier message of its key
--   taken    is on a ticket; from due_at the sweep counts the attempt, unless a claim has the row locked
--   claimed  is seen only by the claiming transaction, unless that commits without complete
--   dead     waits for an operator, since due_at; that is negated once it has let go of its key
create table if not exists postbox_unfinished (
  id         bigint primary key,
  inbox_id   int not null,
  state      varbinary(8) not null,
  due_at     bigint not null,
  turn       bigint not null,                -- its place in its key's line
  attempts   int not null default 0,         -- those that have been counted as failed
  takes      int not null default 0,         -- numbers its entries in postbox_attempts
  swept      boolean not null default false, -- the sweep counted the last attempt; its worker may still claim or report
  ticket     bigint,
  claimed_by bigint unsigned,
  lane       varbinary(520),                 -- tenant and ordering key; null if it has none, or has let go of it
  error      text character set utf8mb4 collate utf8mb4_bin,
  index postbox_due (inbox_id, state, due_at, id),
  index postbox_lanes (inbox_id, lane, turn)
) engine = InnoDB row_format = dynamic;

-- Keys whose first message has gone. postbox_next passes them on, and the sidecar looks again under the intake lock,
-- for a successor that had not committed yet.
create table if not exists postbox_vacated (
  n        bigint auto_increment primary key,
  inbox_id int not null,
  seen     boolean not null default false,
  lane     varbinary(520) not null,
  index postbox_vacated_order (inbox_id, seen, n)
) engine = InnoDB;

-- Failed attempts.
create table if not exists postbox_attempts (
  id      bigint not null,
  n       int not null,
  at      bigint not null,
  attempt int not null,
  outcome varbinary(9) not null,  -- abandoned, failed or rejected
  error   text character set utf8mb4 collate utf8mb4_bin,
  primary key (id, n)
) engine = InnoDB;

-- What has happened since the last fold. Workers only append here, so they share no counter row.
create table if not exists postbox_outcomes (
  n        bigint auto_increment primary key,
  inbox_id int not null,
  at       bigint not null,
  outcome  varbinary(9) not null,  -- done, discarded, retried or dead
  id       bigint not null,
  attempt  int,
  index postbox_outcomes_order (inbox_id, n)
) engine = InnoDB;

-- Finished messages in groups, oldest first: the only thing that pruning reads.
create table if not exists postbox_finished (
  n        bigint auto_increment primary key,
  inbox_id int not null,
  stripped boolean not null default false,  -- their payloads are gone
  since    bigint not null,                 -- after all of them had committed
  entries  mediumblob not null,             -- [[id,time],...]
  index postbox_finished_order (inbox_id, stripped, since)
) engine = InnoDB;

-- Deliveries that must not reach the application, whole.
create table if not exists postbox_quarantine (
  id             bigint auto_increment primary key,
  inbox_id       int not null,
  digest         binary(32) not null,  -- equal for a redelivery, which only adds to copies
  copies         bigint not null,
  received_at    bigint not null,
  bytes          bigint not null,
  reason         varchar(32) character set utf8mb4 collate utf8mb4_bin not null,
  detail         mediumtext character set utf8mb4 collate utf8mb4_bin not null,
  message_id     varbinary(255),
  tenant         varbinary(255),
  source         varbinary(255),
  revision       varbinary(255),
  ordering_key   varbinary(255),
  message_type   varbinary(255),
  headers        longblob not null,
  properties     blob not null,
  exchange       varbinary(255) not null,
  routing_key    varbinary(255) not null,
  raw_properties longblob not null,    -- the AMQP encoding, headers included
  payload        longblob not null,
  unique postbox_quarantine_digest (inbox_id, digest),
  index postbox_quarantine_message_id (message_id)
) engine = InnoDB row_format = dynamic;

-- The rest of a payload that is too large for one statement.
create table if not exists postbox_quarantine_parts (
  id   bigint not null,
  n    int not null,
  part longblob not null,
  primary key (id, n)
) engine = InnoDB;

-- Every send holds a shared lock on its row here, so the rows are never changed.
create table if not exists postbox_outboxes (name varbinary(128) primary key) engine = InnoDB;

-- The relay and the operator's actions take turns under the lock on a row.
create table if not exists postbox_outbox_tallies (
  name      varbinary(128) primary key,
  paused    boolean not null default false,
  writes    bigint not null default 0,
  published bigint not null default 0
) engine = InnoDB;

-- One row per message that the broker has not confirmed: ready, waiting, held or dead. For each key, the rows that are
-- set aside (not ready) come before its ready ones, and exactly one of them is not held.
--
-- With a binary log a trigger needs SUPER, so constraints do the checking, and their names are the messages. Names
-- have room for more than 255 bytes, so that one cut short by a lax sql_mode is still refused.
create table if not exists postbox_outbox (
  id             bigint auto_increment primary key,
  outbox         varbinary(128) not null,
  payload        longtext,
  payload_bytes  longblob,
  message_id     varchar(256) default (uuid()),
  ordering_key   varchar(256),
  tenant         varchar(256),
  message_type   varchar(256),
  routing_key    varchar(256),
  headers        longtext,
  content_type   varchar(256),
  correlation_id varchar(256),
  deliver_at     datetime(3),  -- UTC
  -- The rest belongs to postbox.
  created_at     bigint not null default (timestampdiff(microsecond, '1970-01-01', utc_timestamp(3)) div 1000),
  due_at         bigint not null default (coalesce(timestampdiff(microsecond, '1970-01-01', deliver_at) div 1000, 0)),
  state          varbinary(8) not null default (if(deliver_at is null, 'ready', 'waiting')),
  attempts       int not null default 0,
  bytes          bigint as (coalesce(length(payload), length(payload_bytes), 0) + coalesce(length(headers), 0)) stored,
  lane           varbinary(520),  -- set only while the row is set aside
  error          text,
  index postbox_outbox_due (outbox, state, due_at, id, bytes),
  index postbox_outbox_lanes (outbox, lane, state, id),
  constraint `postbox: no such outbox` foreign key (outbox) references postbox_outboxes (name),
  constraint `postbox: a message needs one payload` check ((payload is null) <> (payload_bytes is null)),
  constraint `postbox: message_id is longer than 255 bytes` check (length(message_id) < 256),
  constraint `postbox: ordering_key is longer than 255 bytes` check (length(ordering_key) < 256),
  constraint `postbox: tenant is longer than 255 bytes` check (length(tenant) < 256),
  constraint `postbox: message_type is longer than 255 bytes` check (length(message_type) < 256),
  constraint `postbox: routing_key is longer than 255 bytes` check (length(routing_key) < 256),
  constraint `postbox: content_type is longer than 255 bytes` check (length(content_type) < 256),
  constraint `postbox: correlation_id is longer than 255 bytes` check (length(correlation_id) < 256),
  constraint `postbox: deliver_at cannot be combined with ordering_key`
    check (deliver_at is null or length(ordering_key) = 0),
  constraint `postbox: headers must be a JSON object`
    check (headers is null or if(json_valid(headers), json_type(headers), '') in ('OBJECT', 'NULL')),
  constraint `postbox: the payload is not JSON, as its content type says` check (
    payload is null or if(
      length(content_type) > 0 and concat(lower(content_type), ';') not like '%/json;%'
                               and concat(lower(content_type), ';') not like '%+json;%', 1, json_valid(payload)) = 1)
) engine = InnoDB row_format = dynamic character set utf8mb4 collate utf8mb4_bin;

-- What operators changed. Never pruned.
create table if not exists postbox_audit (
  n          bigint auto_increment primary key,
  at         bigint not null,
  actor      blob not null,
  role       varbinary(512) not null,
  action     varbinary(16) not null,
  side       varbinary(16) not null,  -- inbox, outbox or quarantine
  name       varbinary(128) not null,
  message_id varbinary(255),
  tenant     varbinary(255),
  detail     mediumblob,              -- for a discarded quarantine entry, which may have no message id
  index postbox_audit_message_id (message_id)
) engine = InnoDB;
