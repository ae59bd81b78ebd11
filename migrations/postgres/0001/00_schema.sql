-- A DBA may have made the schema for a role that cannot create one. IF NOT EXISTS would still need that right.
do $$
begin
  if not exists (select from pg_namespace where nspname = 'postbox') then
    create schema postbox;
  end if;
end $$;

create table postbox.migrations (
  version         int primary key,
  compatible_from int not null,  -- a binary that knows at least this version works on it, as in a rolling upgrade
  applied_at      timestamptz not null default now()
);
