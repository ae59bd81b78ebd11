//! What the broker allows, and what hand-written code gets. Each returns messages a second.

use crate::{
    support::{Engine, Message, World},
    workload::Load,
};
use futures_util::StreamExt;
use lapin::{Consumer, message::Delivery, options::BasicAckOptions};
use sqlx::{MySqlPool, PgPool, QueryBuilder, SqlitePool, pool::PoolOptions};
use std::time::Instant;

/// Pipelined confirms and no database: the ceiling for a relay.
pub async fn publish_only(world: &World, load: Load) -> f64 {
    let (messages, window) = (load.messages().collect::<Vec<_>>(), ((64 << 20) / load.bytes).min(4000));
    let publish = async |Message { properties, body }| {
        let (channel, queue) = (&world.amqp.channel, world.queue.as_str().into());
        let sent = channel.basic_publish("".into(), queue, Default::default(), &body, properties);
        assert!(sent.await.unwrap().await.unwrap().is_ack());
    };
    let began = Instant::now();
    futures_util::stream::iter(messages).for_each_concurrent(window, publish).await;
    load.count as f64 / began.elapsed().as_secs_f64()
}

async fn consumer(world: &World, prefetch: u16) -> Consumer {
    let channel = &world.amqp.channel;
    channel.basic_qos(prefetch, Default::default()).await.unwrap();
    channel.basic_consume(world.queue.as_str().into(), "".into(), Default::default(), Default::default()).await.unwrap()
}

/// A table with one index.
enum Bare {
    Postgres(PgPool),
    Mysql(MySqlPool),
    Sqlite(SqlitePool),
}

impl Bare {
    async fn new(world: &World, connections: u32) -> Self {
        fn options<D: sqlx::Database>(connections: u32) -> PoolOptions<D> {
            PoolOptions::new().max_connections(connections).min_connections(connections).test_before_acquire(false)
        }
        let (url, engine) = (&world.database_url, world.db.engine);
        let columns = engine.pick(
            "text primary key, payload bytea compression lz4",
            "varbinary(255) primary key, payload longblob",
            "text primary key, payload blob",
        );
        world
            .db
            .run(&format!(
                "{}create table if not exists bare (id {columns})",
                engine.pick("", "", "pragma journal_mode = wal; ")
            ))
            .await;
        match engine {
            Engine::Postgres => Self::Postgres(options(connections).connect(url).await.unwrap()),
            Engine::Mysql => Self::Mysql(options(connections).connect(url).await.unwrap()),
            // It has one writer, and more connections would only wait for each other.
            Engine::Sqlite => Self::Sqlite(options(1).connect(url).await.unwrap()),
        }
    }

    async fn insert(&self, batch: &[Delivery]) {
        macro_rules! values {
            ($pool:expr, $insert:literal) => {{
                let mut insert = QueryBuilder::new($insert);
                insert.push_values(batch, |mut row, delivery| {
                    row.push_bind(id(delivery)).push_bind(&delivery.data);
                });
                insert.build().execute($pool).await.map(drop)
            }};
        }
        let inserted = match (self, batch) {
            (Self::Postgres(pool), [one]) => {
                let insert = sqlx::query("insert into bare values ($1, $2) on conflict do nothing");
                insert.bind(id(one)).bind(&one.data).execute(pool).await.map(drop)
            }
            (Self::Postgres(pool), _) => {
                let insert = sqlx::query(
                    "insert into bare select * from unnest($1::text[], $2::bytea[]) on conflict do nothing",
                );
                let bodies: Vec<_> = batch.iter().map(|delivery| &delivery.data[..]).collect();
                insert.bind(batch.iter().map(id).collect::<Vec<_>>()).bind(bodies).execute(pool).await.map(drop)
            }
            (Self::Mysql(pool), _) => values!(pool, "insert ignore into bare "),
            (Self::Sqlite(pool), _) => values!(pool, "insert or ignore into bare "),
        };
        inserted.unwrap();
    }
}

fn id(delivery: &Delivery) -> &str {
    delivery.properties.message_id().as_ref().unwrap().as_str()
}

/// One insert and one ack for each message, on 16 connections.
pub async fn hand_written(world: &World, load: Load) -> f64 {
    let (table, began) = (&Bare::new(world, 16).await, Instant::now());
    let store = async |delivery: lapin::Result<Delivery>| {
        let delivery = delivery.unwrap();
        table.insert(std::slice::from_ref(&delivery)).await;
        delivery.ack(Default::default()).await.unwrap();
    };
    consumer(world, 250).await.take(load.count).for_each_concurrent(16, store).await;
    load.count as f64 / began.elapsed().as_secs_f64()
}

/// One ack for each batch and, with `insert`, one insert into a table with one index: the ceiling for an inbox.
pub async fn batched(world: &World, load: Load, insert: bool) -> f64 {
    let (table, began) = (Bare::new(world, 1).await, Instant::now());
    let width = ((32 << 20) / load.bytes).min(500);
    let mut batches = consumer(world, width as u16 * 4).await.take(load.count).map(Result::unwrap).ready_chunks(width);
    while let Some(batch) = batches.next().await {
        if insert {
            table.insert(&batch).await;
        }
        batch.last().unwrap().ack(BasicAckOptions { multiple: true }).await.unwrap();
    }
    load.count as f64 / began.elapsed().as_secs_f64()
}
