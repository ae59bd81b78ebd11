-- Tables. All are private except postbox.outbox, which takes plain INSERTs. Read the others through the views.

-- Who runs, and what each may do alone. A lease lasts as long as its holder's row here.
create table postbox.sidecars (
  id         text collate "C" primary key,
  host       text not null,
  expires_at timestamptz not null
);

create table postbox.leases (
  name   text collate "C" primary key,  -- 'consume NAME', 'relay NAME', 'upkeep inbox NAME' and so on
  holder text collate "C" not null
);

-- The policy columns are written by the sidecar, from its config.
create table postbox.inboxes (
  id                int generated always as identity primary key,
  name              text collate "C" not null unique,
  selectors         jsonb not null,
  selectors_version int not null default 1,  -- a batch identified under another version is refused
  max_attempts      int not null,
  retry_seconds     float8[] not null,       -- the wait after each attempt; the last one repeats
  dead_holds_key    boolean not null,
  claim_timeout_ms  int not null,
  keep_payloads     interval not null,
  keep_ids          interval not null,
  max_pending       bigint not null,
  paused            boolean not null default false
);

-- Message ids and turns: both give an order of arrival.
create sequence postbox.turns;

-- One row per accepted event. Its identity index is the duplicate guard.
create table postbox.messages (
  id               bigint primary key,
  received_at      timestamptz not null,
  inbox_id         int not null,
  edition          int not null,               -- above 0: a conflict that an operator admitted as a new event
  fingerprint_rule int not null,               -- fingerprints compare only under one rule
  form             smallint not null,          -- what the body can be read as: 0 bytes, 1 text, 2 jsonb
  discarded        boolean not null default false,
  message_id       text collate "C" not null,
  tenant           text collate "C" not null,  -- an absent part is '', so that the index compares it
  source           text collate "C" not null,
  revision         text collate "C" not null,
  fingerprint      bytea not null,
  ordering_key     text collate "C",
  message_type     text,
  content_type     text,
  routing_key      text,
  headers          text,                       -- JSON, parsed only for a claim that selects it
  properties       text,
  payload          bytea,                      -- as sent; null after keep_payloads
  body             bytea,                      -- the decoded payload, where it differs
  constraint messages_identity unique (message_id, inbox_id, tenant, source, revision, edition)
);
create index messages_editions on postbox.messages (message_id) where edition > 0;

-- One row per message that is not done:
--   ready    can be claimed, with others, in order of turn
--   waiting  can be claimed from due_at, alone
--   held     is behind an earlier message of its key
--   dead     waits for an operator
--
-- Exactly-once and order rest on row locks and the intake lock. Only the attempt count rests on xmax: a claim deletes
-- the row, and its rollback leaves xmax set. Freezing, a restore, a server crash or a racing claim can erase that
-- mark; the message then gets one free attempt. Two rules keep the mark meaningful:
--   1. A row is never updated, only deleted and inserted. An update could carry a lock into the new version.
--   2. Nothing locks a row except to delete it. No foreign key points at it.
create table postbox.unfinished (
  id       bigint primary key,
  turn     bigint,
  due_at   timestamptz not null,            -- dead: when it died
  inbox_id int not null,
  attempts int not null default 0,
  swept    boolean not null default false,  -- the sweep counted the last attempt; its worker may still report on it
  state    text collate "C" not null,
  lane     text collate "C",                -- tenant and ordering key; null if it has none, or has let go of it
  error    text                             -- dead: why
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);
create index unfinished_ready on postbox.unfinished (inbox_id, turn) where state = 'ready';
create index unfinished_waiting on postbox.unfinished (inbox_id, due_at) where state = 'waiting';
create index unfinished_dead on postbox.unfinished (inbox_id, (lane is null), id) where state = 'dead';

-- A key's rows form a line, in order of id, and all but the first are held. Integers compare faster than text, so the
-- index has a hash. With a plain `id`, the planner may take the order from the primary key, and read the whole backlog.
create index unfinished_lines on postbox.unfinished (hashtextextended(lane, inbox_id), (id + 0)) where lane is not null;

-- The rows of a line above an id. Order them by `place`.
create function postbox.line(box int, lane text, after_id bigint)
returns table (place bigint, address tid, id bigint, state text) language sql stable
begin atomic
  select u.id + 0, u.ctid, u.id, u.state from postbox.unfinished u
  where hashtextextended(u.lane, u.inbox_id) = hashtextextended(line.lane, box) and u.id + 0 > after_id
    and u.lane = line.lane collate "C" and u.inbox_id + 0 = box;
end;

-- Keys of different tenants are different keys. The length keeps ('ab', 'c') apart from ('a', 'bc').
create function postbox.lane(tenant text, ordering_key text) returns text language sql immutable
return length(coalesce(tenant, ''))::text || ':' || coalesce(tenant, '') || ordering_key;

-- complete() cannot see a successor that is uncommitted, or newer than its snapshot. When it finds none it leaves
-- the key here, and the sidecar looks again. So accepting never waits for a handler, nor a handler for accepting.
create table postbox.vacated (
  turn     bigint not null default nextval('postbox.turns'),
  inbox_id int not null,
  lane     text collate "C" not null,
  id       bigint not null,  -- of the message that was first in the line
  primary key (inbox_id, turn)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);

-- The line has no row up to this id. To see that a line is empty, a search steps over all its deleted rows, and an old
-- snapshot keeps those. So now and then a new line notes its start. Losing a note costs only time.
create table postbox.line_starts (
  id       bigint not null,
  at       timestamptz not null default now(),
  inbox_id int not null,
  lane     text collate "C" not null,
  primary key (lane, inbox_id, id)
);
create index line_starts_age on postbox.line_starts (at);

-- Where scans may start while vacuum is behind, and the front of an index is all deleted rows. Only a hint: the
-- sweep writes one when it finds the front slow, and keeps checking what lies before it.
create table postbox.floors (
  inbox_id     int not null,
  at           timestamptz not null,
  ready_turn   bigint not null,
  vacated_turn bigint not null,
  due_at       timestamptz not null,
  last_turn    bigint not null,       -- the newest turn at this time: the next floor stays below it
  recheck_at   timestamptz not null,  -- when to scan from the front again
  primary key (inbox_id, at)
);

-- Failed attempts.
create table postbox.attempts (
  id      bigint not null,
  n       bigint generated always as identity,
  at      timestamptz not null default clock_timestamp(),
  attempt int not null,
  outcome text not null,  -- abandoned, failed or rejected
  error   text,
  primary key (id, n)
);

-- What has happened since the last fold. Writers only append here, so they share no counter row.
create table postbox.outcomes (
  at       timestamptz not null default clock_timestamp(),
  inbox_id int not null,
  count    int not null,
  outcome  text collate "C" not null,  -- accepted, done, discarded, retried or dead
  ids      bigint[]                    -- done and discarded
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);
create index outcomes_order on postbox.outcomes (inbox_id, at);
alter table postbox.outcomes replica identity full;

-- Totals as of the last fold.
create table postbox.tallies (
  inbox_id  int primary key,
  accepted  bigint not null default 0,
  done      bigint not null default 0,
  discarded bigint not null default 0,
  folded_to timestamptz not null default '-infinity'
);

-- Finished messages in groups, oldest first: the only thing that pruning reads.
create table postbox.finished (
  inbox_id int not null,
  stripped boolean not null default false,  -- their payloads are gone
  since    timestamptz not null,            -- after all of them had committed
  n        bigint generated always as identity,
  ids      bigint[] not null,
  times    timestamptz[] not null,          -- when each was claimed for the last time, or discarded
  primary key (inbox_id, stripped, since, n)
);

-- Deliveries that must not reach the application, whole.
create table postbox.quarantine (
  id             bigint generated always as identity primary key,
  inbox_id       int not null,
  digest         bytea not null,  -- equal for a redelivery, which only adds to copies
  copies         bigint not null default 1,
  received_at    timestamptz not null default now(),
  reason         text not null,
  detail         text not null,
  message_id     text collate "C",
  tenant         text collate "C",
  source         text collate "C",
  revision       text collate "C",
  ordering_key   text collate "C",
  message_type   text,
  headers        text not null,
  properties     text not null,
  exchange       bytea not null,
  routing_key    bytea not null,
  raw_properties bytea not null,  -- the AMQP encoding, headers included
  payload        bytea not null,
  unique (inbox_id, digest)
);
create index quarantine_message_id on postbox.quarantine (message_id) where message_id is not null;

create table postbox.outboxes (
  name   text collate "C" primary key,
  paused boolean not null default false
);

-- Apart from `outboxes`, which every send reads and which therefore has to stay small.
create table postbox.outbox_tallies (
  name      text collate "C" primary key,
  published bigint not null default 0
);

-- One row per message that the broker has not confirmed. The states are those of `unfinished`. For each key, the rows
-- that are set aside (not ready) come before its ready ones, and exactly one of them is not held. A row that starts
-- waiting never gets a due_at in the past, because the relay does not look there.
create table postbox.outbox (
  id             bigint generated always as identity primary key,
  outbox         text collate "C" not null,
  payload        text,
  payload_bytes  bytea,
  message_id     text collate "C" not null,
  ordering_key   text collate "C",
  tenant         text collate "C",
  message_type   text,
  routing_key    text,
  headers        jsonb,
  content_type   text not null,
  correlation_id text,
  deliver_at     timestamptz,
  -- The rest belongs to postbox.
  created_at     timestamptz not null,
  due_at         timestamptz not null,  -- dead: when it died
  attempts       int not null,
  state          text collate "C" not null,
  lane           text collate "C",      -- set only while the row is set aside
  error          text
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);
-- Queries write `outbox between X and X`. With `=`, the planner may take the order by id from the primary key instead.
create index outbox_ready on postbox.outbox (outbox, id) where state = 'ready';
create index outbox_aside on postbox.outbox (outbox, state, due_at) where state <> 'ready';
create index outbox_lanes on postbox.outbox (outbox, lane, (state = 'held'), id) where lane is not null;

-- What operators changed. Never pruned.
create table postbox.audit (
  n          bigint generated always as identity primary key,
  at         timestamptz not null default clock_timestamp(),
  actor      text not null,
  role       text not null default session_user,
  action     text not null,
  side       text not null,  -- inbox, outbox or quarantine
  name       text not null,
  message_id text collate "C",
  tenant     text,
  detail     text            -- for a discarded quarantine entry, which may have no message id
);
create index audit_message_id on postbox.audit (message_id) where message_id is not null;

-- No plan depends on these columns. ANALYZE would spend most of its time on them, and keep samples of messages in
-- pg_stats after the messages are gone.
alter table postbox.messages alter payload set statistics 0, alter body set statistics 0,
  alter headers set statistics 0, alter properties set statistics 0, alter fingerprint set statistics 0;
alter table postbox.quarantine alter payload set statistics 0, alter headers set statistics 0,
  alter properties set statistics 0, alter raw_properties set statistics 0, alter detail set statistics 0;
alter table postbox.outbox alter payload set statistics 0, alter payload_bytes set statistics 0,
  alter headers set statistics 0;
alter table postbox.outcomes alter ids set statistics 0;
alter table postbox.finished alter ids set statistics 0, alter times set statistics 0;

-- lz4 compresses large bodies several times faster than the default.
do $$
begin
  alter table postbox.messages alter payload set compression lz4, alter body set compression lz4;
  alter table postbox.quarantine alter payload set compression lz4;
  alter table postbox.outbox alter payload set compression lz4, alter payload_bytes set compression lz4;
exception when feature_not_supported then
  null;
end $$;

-- Advisory locks use two integers: one of these classes, then an inbox's id or the hash of an outbox's name.
create function postbox.lock_class(purpose text) returns int language sql immutable
return 1885500000 + array_position(array['intake', 'sweep', 'serial claim', 'relay', 'leases', 'editions'], purpose);
