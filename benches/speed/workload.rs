//! The messages and rows that every contender gets.

use crate::support::{Db, Engine, Message, World, message, setting};

#[derive(Clone, Copy)]
pub struct Load {
    pub count: usize,
    pub bytes: usize,
    pub queue_type: &'static str,
    /// Decides the ids.
    pub seed: u64,
    /// A database server's URL. By default PostgreSQL's.
    pub server: Option<&'static str>,
}

impl Load {
    pub const USUAL: Self = Self { count: 100_000, bytes: 256, queue_type: "quorum", seed: 1, server: None };

    /// The same ids each time, scattered like random ones. Bodies do not compress.
    pub fn messages(self) -> impl Iterator<Item = Message> {
        let mut rng = fastrand::Rng::with_seed(self.seed);
        let noise: String = (0..self.bytes + 1000).map(|_| rng.alphanumeric()).collect();
        (0..self.count).map(move |n| {
            let (id, pad) = (format!("{:032x}", rng.u128(..)), &noise[n % 1000..][..self.bytes - 80]);
            let body = format!(r#"{{"id":"{id}","sku":"SKU-{:03}","units":7,"pad":"{pad}"}}"#, n % 1000);
            message(id, body).with(|properties| properties.with_content_type("application/json".into()))
        })
    }

    pub async fn world(self) -> World {
        let server = self.server.map_or_else(|| setting("POSTBOX_TEST_DATABASE_URL"), String::from);
        let world = World::on(&server, &setting("POSTBOX_TEST_AMQP_URL")).await;
        world.amqp.declare(&world.queue, &[("x-queue-type", self.queue_type)]).await;
        world
    }

    /// `key` and `deliver_at` are SQL over `n`.
    pub async fn fill_outbox(self, db: &Db, key: &str, deliver_at: &str) {
        let mut rng = fastrand::Rng::with_seed(1);
        let noise: String = (2..self.bytes).map(|_| rng.alphanumeric()).collect();
        for first in (0..self.count).step_by(500_000) {
            let numbers = db.numbers(first..self.count.min(first + 500_000));
            let into = "postbox.outbox (outbox, payload, ordering_key, deliver_at)";
            db.run(&format!(
                "insert into {into} select 'events', '\"{noise}\"', {key}, {deliver_at} from {numbers} order by n"
            ))
            .await;
        }
    }
}

/// The business table.
pub async fn add_stock(db: &Db) {
    let room = db.engine.pick("with (fillfactor = 50)", "", "");
    db.run(&format!("create table stock (sku int primary key, available bigint) {room}")).await;
    db.run(&format!("insert into stock select n, 1e9 from {}", db.numbers(0..1000))).await;
}

/// Frees the disk, and keeps one run's writes from being flushed during the next.
pub async fn discard(world: World) {
    world.amqp.delete(&world.queue).await;
    match world.db.engine {
        Engine::Postgres => {
            let server = Db::connect(&setting("POSTBOX_TEST_DATABASE_URL")).await;
            server.run(&format!("drop database {} with (force)", world.queue)).await;
        }
        Engine::Mysql => drop(world.db.run(&format!("drop database {}", world.queue)).await),
        Engine::Sqlite => std::fs::remove_dir_all(&world.dir).unwrap(),
    }
}

/// Writes rows as `accept` would, much faster than the broker could deliver them. `state` is ready, dead, done or,
/// on PostgreSQL, waiting (for a day).
pub async fn fill_inbox(db: &Db, count: usize, state: &str, keys: Option<usize>) {
    if db.engine != Engine::Postgres {
        return fill_portable_inbox(db, count, state, keys).await;
    }
    let key = keys.map_or("null".into(), |keys| format!("n % {keys} || ' of {keys}'"));
    let held = keys.map_or("false".into(), |keys| format!("row_number() over (order by id) > {keys}"));
    db.run(&format!(
        r#"with made as (
             insert into postbox.messages (id, received_at, inbox_id, edition, fingerprint_rule, form,
                                           message_id, tenant,
                                           source, revision, fingerprint, ordering_key, headers, properties, payload)
             select nextval('postbox.turns'), now(), 1, 0, 0, 2, md5(random()::text), '', '', '', '\x00', {key}, '{{}}',
                    '{{"delivery_mode":2}}', convert_to('{{"p":"' || repeat('x', 248) || '"}}', 'UTF8')
             from generate_series(1, {count}) n returning id, ordering_key),
           queued as (
             insert into postbox.unfinished (id, turn, due_at, inbox_id, state, lane, error)
             select id, id, now() + ('{state}' = 'waiting')::int * interval '1 day', 1,
                    case when {held} then 'held' else '{state}' end, postbox.lane('', ordering_key),
                    case when '{state}' = 'dead' and not {held} then 'no stock for order ' || id end
             from made where '{state}' <> 'done')
           insert into postbox.finished (inbox_id, since, ids, times)
           select 1, now(), array_agg(id), array_agg(now()) from made where '{state}' = 'done' group by id / 500;
           update postbox.tallies set accepted = accepted + {count}, done = done + {count} * ('{state}' = 'done')::int"#
    ))
    .await;
}

async fn fill_portable_inbox(db: &Db, count: usize, state: &str, keys: Option<usize>) {
    let (last, now) = (db.count("postbox.messages").await, std::time::UNIX_EPOCH.elapsed().unwrap().as_millis());
    let key = keys.map_or("null".into(), |keys| format!("n % {keys}"));
    let (random, group) = match db.engine {
        Engine::Mysql => ("hex(random_bytes(16))", "json_arrayagg(json_array(id, received_at))"),
        _ => ("hex(randomblob(16))", "json_group_array(json_array(id, received_at))"),
    };
    let (payload, numbers) = (format!(r#"{{"p":"{}"}}"#, "x".repeat(248)), db.numbers(0..count));
    let heads = last + keys.unwrap_or(count) as i64;
    db.run(&format!(
        r#"insert into postbox.messages (id, received_at, inbox_id, edition, fingerprint_rule, form, message_id, tenant,
                                         source, revision, fingerprint, ordering_key, headers, properties, payload)
           select {last} + n + 1, {now}, 1, 0, 0, 2, {random}, '', '', '', '', {key}, '{{}}', '{{"delivery_mode":2}}',
                  '{payload}' from {numbers} order by n;
           insert into postbox.unfinished (id, inbox_id, state, due_at, turn, lane, error)
           select id, 1, case when id > {heads} then 'held' else '{state}' end, {now}, id, '0:' || ordering_key,
                  case when '{state}' = 'dead' then 'no stock for order ' || id end
           from postbox.messages where id > {last} and '{state}' <> 'done';
           insert into postbox.finished (inbox_id, since, entries)
           select 1, {now}, {group} from postbox.messages where id > {last} and '{state}' = 'done'
           group by id - id % 500;
           update postbox.tallies set accepted = accepted + {count}, done = done + {count} * ('{state}' = 'done')"#
    ))
    .await;
}
