-- Tables. All are private except postbox_outbox, which takes plain INSERTs. Read the others through the views.
--
-- They are those of migrations/mysql, which explains them. The application's own SQLite has to parse all of this
-- schema, so it keeps to the syntax of 3.31. Times are Unix milliseconds. Payloads come last in their rows, because
-- a column after one can only be reached by reading it.

create table postbox_migrations (version integer primary key, compatible_from integer not null);

create table postbox_sidecars (id text primary key, host text not null, expires_at integer not null) without rowid;

create table postbox_leases (name text primary key, holder text not null) without rowid;

create table postbox_inboxes (
  id                integer primary key autoincrement,
  name              text not null unique,
  selectors         text not null,
  selectors_version integer not null default 1,
  max_attempts      integer not null default 1,
  dead_holds_key    integer not null default 1,
  claim_timeout_ms  integer not null default 0,
  keep_payloads_ms  integer not null default 0,
  keep_ids_ms       integer not null default 0,
  max_pending       integer not null default 1,
  paused            integer not null default 0,
  retried_last      integer not null default 0  -- retries and new messages take turns
);

create table postbox_schedule (
  inbox_id integer not null,
  attempt  integer not null,
  wait_ms  integer not null,
  primary key (inbox_id, attempt)
) without rowid;

create table postbox_tallies (
  inbox_id   integer primary key,
  writes     integer not null default 0,
  accepted   integer not null default 0,
  done       integer not null default 0,
  discarded  integer not null default 0,
  look_first integer not null default 0
);

create table postbox_messages (
  id               integer primary key autoincrement,
  received_at      integer not null,
  inbox_id         integer not null,
  edition          integer not null,
  fingerprint_rule integer not null,
  form             integer not null,
  discarded        integer not null default 0,
  message_id       text not null,
  tenant           text not null,
  source           text not null,
  revision         text not null,
  fingerprint      blob not null,
  ordering_key     text,
  message_type     text,
  content_type     text,
  routing_key      text,
  headers          text,
  properties       text,
  body             blob,
  payload          blob
);
create unique index postbox_identity on postbox_messages (message_id, inbox_id, tenant, source, revision, edition);

create table postbox_never (id integer primary key);  -- stays empty

create table postbox_unfinished (
  id       integer primary key,
  inbox_id integer not null,
  state    text not null,
  due_at   integer not null,
  turn     integer not null,
  attempts integer not null default 0,
  takes    integer not null default 0,
  swept    integer not null default 0,
  ticket   text,
  claimed  integer references postbox_never deferrable initially deferred,  -- so a claimed row cannot be committed
  lane     text,
  error    text
);
create index postbox_due on postbox_unfinished (inbox_id, state, due_at);
create index postbox_lanes on postbox_unfinished (inbox_id, lane, turn) where lane is not null;
create index postbox_tickets on postbox_unfinished (ticket) where ticket is not null;
create index postbox_claims on postbox_unfinished (claimed) where claimed is not null;

create table postbox_vacated (
  n        integer primary key,
  inbox_id integer not null,
  seen     integer not null default 0,
  lane     text not null
);
create index postbox_vacated_order on postbox_vacated (inbox_id, seen);

create table postbox_attempts (
  id      integer not null,
  n       integer not null,
  at      integer not null,
  attempt integer not null,
  outcome text not null,
  error   text,
  primary key (id, n)
);

create table postbox_outcomes (
  n        integer primary key,
  inbox_id integer not null,
  at       integer not null,
  outcome  text not null,
  id       integer not null,
  attempt  integer
);
create index postbox_outcomes_order on postbox_outcomes (inbox_id);

create table postbox_finished (
  n        integer primary key,
  inbox_id integer not null,
  stripped integer not null default 0,
  since    integer not null,
  entries  text not null
);
create index postbox_finished_order on postbox_finished (inbox_id, stripped, since);

create table postbox_quarantine (
  id             integer primary key autoincrement,
  inbox_id       integer not null,
  digest         blob not null,
  copies         integer not null,
  received_at    integer not null,
  bytes          integer not null,
  reason         text not null,
  detail         text not null,
  message_id     text,
  tenant         text,
  source         text,
  revision       text,
  ordering_key   text,
  message_type   text,
  headers        text not null,
  properties     text not null,
  exchange       blob not null,
  routing_key    blob not null,
  raw_properties blob not null,
  payload        blob not null
);
create unique index postbox_quarantine_digest on postbox_quarantine (inbox_id, digest);
create index postbox_quarantine_message_id on postbox_quarantine (message_id);

create table postbox_quarantine_parts (
  id   integer not null,
  n    integer not null,
  part blob not null,
  primary key (id, n)
);

create table postbox_outboxes (name text primary key) without rowid;

create table postbox_outbox_tallies (
  name      text primary key,
  paused    integer not null default 0,
  writes    integer not null default 0,
  published integer not null default 0
) without rowid;

create table postbox_outbox (
  id             integer primary key autoincrement,
  outbox         text not null,
  -- These belong to postbox.
  created_at     integer not null default (cast((julianday('now') - 2440587.5) * 86400000 + 0.5 as integer)),
  due_at         integer not null default 0,
  state          text not null default 'ready',
  attempts       integer not null default 0,
  lane           text,
  error          text,
  -- And these to the application.
  message_id     text default (lower(
    hex(randomblob(4)) || '-' || hex(randomblob(2)) || '-4' || substr(hex(randomblob(2)), 2) || '-8'
    || substr(hex(randomblob(2)), 2) || '-' || hex(randomblob(6)))),
  ordering_key   text,
  tenant         text,
  message_type   text,
  routing_key    text,
  content_type   text,
  correlation_id text,
  deliver_at     text,
  headers        text,
  payload        text,
  payload_bytes  blob
);
create index postbox_outbox_due on postbox_outbox (outbox, state, due_at);
create index postbox_outbox_lanes on postbox_outbox (outbox, lane, state) where lane is not null;

create table postbox_audit (
  n          integer primary key autoincrement,
  at         integer not null,
  actor      text not null,
  role       text not null,
  action     text not null,
  side       text not null,
  name       text not null,
  message_id text,
  tenant     text,
  detail     text
);
create index postbox_audit_message_id on postbox_audit (message_id);

create view postbox_now (ms) as select cast((julianday('now') - 2440587.5) * 86400000 + 0.5 as integer);
