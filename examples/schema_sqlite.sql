-- The application's own tables, on SQLite. postbox keeps its tables in the same file, with the prefix `postbox_`.

create table stock (
  sku   text primary key not null,
  units integer not null check (units >= 0)
);

-- No unique index on message_id: the inbox hands out each event once.
create table reservations (
  id         integer primary key,
  message_id text not null,
  sku        text not null,
  units      integer not null constraint units_are_positive check (units > 0),
  result     text not null check (result in ('reserved', 'refused'))
);

insert into stock values ('SKU-47', 19), ('SKU-90', 5);
