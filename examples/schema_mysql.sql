-- The application's own tables, on MySQL or MariaDB. postbox keeps its tables beside them, with the prefix `postbox_`.

create table stock (
  sku   varchar(255) primary key,
  units integer not null check (units >= 0)
) engine = InnoDB collate = utf8mb4_bin;

-- No unique index on message_id: the inbox hands out each event once.
create table reservations (
  id         bigint auto_increment primary key,
  message_id text not null,
  sku        varchar(255) not null,
  units      integer not null,
  result     varchar(8) not null check (result in ('reserved', 'refused')),
  constraint units_are_positive check (units > 0)
) engine = InnoDB collate = utf8mb4_bin;

insert into stock values ('SKU-47', 19), ('SKU-90', 5);
