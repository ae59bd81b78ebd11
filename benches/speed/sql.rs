//! The application's side, driven by pgbench on four connections with prepared statements.

use crate::{
    broker::{install, rate_of},
    report::compare,
    support::*,
    workload::{Load, discard, fill_inbox},
};
use std::process::Command;

const CONNECTIONS: usize = 4;
const MUTATE: &str = "update stock set available = available - 1 where sku = :sku;";

/// Transactions a second.
fn pgbench(world: &World, statements: &[&str], transactions: usize) -> f64 {
    let script = world.dir.join("script.sql");
    std::fs::write(&script, format!("\\set sku random(0, 999)\nbegin;\n{}\ncommit;\n", statements.join("\n"))).unwrap();
    let programs = std::fs::read_to_string(format!("{}/postgres/bin", setting("POSTBOX_TEST_DIR"))).unwrap();
    let mut command = Command::new(format!("{}/pgbench", programs.trim()));
    command.args(["--no-vacuum", "--protocol=prepared", &format!("--client={CONNECTIONS}")]);
    command
        .arg(format!("--transactions={}", transactions / CONNECTIONS))
        .arg("--file")
        .arg(script)
        .arg(&world.database_url);
    let output = Ran::from(&mut command).expect(0, &["tps = "]).stdout.clone();
    output.split("tps = ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
}

async fn shop() -> World {
    let world = Load::USUAL.world().await;
    install(&world, &(inbox("max_pending = 10_000_000") + &outbox("")));
    world
        .db
        .run(
            "create table stock (sku int primary key, available bigint) with (fillfactor = 50);
                  insert into stock select n, 1e9 from generate_series(0, 999) n",
        )
        .await;
    world
}

/// Messages a second.
fn claims(world: &World, rows: usize, count: usize) -> f64 {
    let statements = match rows {
        1 => ["select * from postbox.claim('orders') \\aset", MUTATE, "select postbox.complete(:id);"],
        _ => [
            "select array_agg(id)::text as ids, sum(length(payload_text)) from postbox.claim('orders', 100) \\gset",
            MUTATE,
            "select postbox.complete_all(:ids);",
        ],
    };
    pgbench(world, &statements, count / rows) * rows as f64
}

/// A table with one index, and the usual pattern: lock the oldest rows, work, delete them. It counts no attempts.
async fn hand_written(world: &World, rows: usize, count: usize) -> f64 {
    world
        .db
        .run(&format!(
            "create table jobs (id bigserial primary key, payload jsonb);
         insert into jobs (payload) select jsonb_build_object('p', repeat('x', 248)) from generate_series(1, {count})"
        ))
        .await;
    world.db.run("vacuum analyze").await;
    let take = format!(
        "select array_agg(id)::text as ids, sum(length(payload::text))
         from (select * from jobs order by id limit {rows} for update skip locked) j \\gset"
    );
    pgbench(world, &[&take, MUTATE, "delete from jobs where id = any (:ids);"], count / rows * 2 / 3) * rows as f64
}

pub async fn claim() {
    for (rows, count) in [(1, 20_000), (100, 200_000)] {
        let names = ["empty transaction", "SKIP LOCKED and DELETE", "postbox", "postbox, 1,000 keys"];
        compare(&format!("Claim {rows}, mutate and complete, messages a second"), &names, 2, async |name| {
            let world = shop().await;
            let rate = match name {
                "empty transaction" => pgbench(&world, &["select 1;", MUTATE, "select 1;"], 20_000) * rows as f64,
                "SKIP LOCKED and DELETE" => hand_written(&world, rows, count * 3 / 2).await,
                _ => {
                    fill_inbox(&world.db, count * 3 / 2, "ready", name.contains("keys").then_some(1000)).await;
                    world.db.run("vacuum analyze").await;
                    let _sidecar = world.replica().await;
                    claims(&world, rows, count)
                }
            };
            discard(world).await;
            rate
        })
        .await;
    }
}

pub async fn send() {
    let payload = format!("'{{\"p\": \"{}\"}}'", "x".repeat(247));
    compare("One send, transactions a second", &["plain insert", "postbox.send"], 1, async |name| {
        let world = shop().await;
        world.db.run("create table plain (id bigserial primary key, payload text)").await;
        let statement = match name {
            "plain insert" => format!("insert into plain (payload) values ({payload});"),
            _ => format!("select postbox.send('events', {payload});"),
        };
        let rate = pgbench(&world, &[&statement], 20_000);
        discard(world).await;
        rate
    })
    .await;
}

/// Conditions under which a queue in a database usually collapses.
pub async fn strain() {
    let conditions = [
        "undisturbed",
        "2 million pending, no statistics",
        "a held snapshot, after 1 million",
        "a held snapshot, after 2 million",
    ];
    let passed = |condition: &str| if condition.ends_with("1 million") { 1_000_000 } else { 2_000_000 };
    compare("Claim 1 under strain, messages a second", &conditions, 1, async |condition| {
        let world = shop().await;
        world.db.run("alter table postbox.unfinished set (autovacuum_enabled = off)").await;
        let _holder = if condition.contains("snapshot") { Some(hold_snapshot(&world).await) } else { None };
        fill_inbox(&world.db, 30_000 + if condition == "undisturbed" { 0 } else { passed(condition) }, "ready", None)
            .await;
        world.db.run("checkpoint").await;
        let sidecar = world.replica().await;
        if condition.contains("snapshot") {
            claims(&world, 100, passed(condition));
        }
        let rate = claims(&world, 1, 10_000);
        drop(sidecar);
        discard(world).await;
        rate
    })
    .await;

    let conditions = [conditions[0], conditions[1], conditions[2], "200,000 behind a dead row", "1 million scheduled"];
    compare("Outbox to broker under strain, messages a second", &conditions, 1, strained_relay).await;
}

async fn hold_snapshot(world: &World) -> Db {
    let holder = world.connect().await;
    holder.run("begin isolation level repeatable read; select count(*) from stock").await;
    holder
}

async fn add_rows(world: &World, count: usize, key: &str, deliver_at: &str) {
    let sql = format!(
        "insert into postbox.outbox (outbox, payload, ordering_key, deliver_at)
         select 'events', '{{}}', {key}, {deliver_at} from generate_series(1, {count})"
    );
    world.db.run(&sql).await;
}

async fn strained_relay(condition: &str) -> f64 {
    let (world, load) = (shop().await, Load::USUAL);
    world.configure(&outbox(""));
    world.db.run("alter table postbox.outbox set (autovacuum_enabled = off)").await;
    let _holder = if condition.contains("snapshot") { Some(hold_snapshot(&world).await) } else { None };
    if condition.contains("snapshot") {
        add_rows(&world, 1_000_000, "null", "null").await;
        world.db.run("delete from postbox.outbox").await;
    } else if condition.contains("scheduled") {
        add_rows(&world, 1_000_000, "null", "now() + '1 day'").await;
    } else if condition.contains("dead") {
        add_rows(&world, 200_001, "'stuck'", "null").await;
        world.db.run(r#"update postbox.outbox set headers = '{"CC": 1}' where id = 1"#).await;
        let sidecar = world.replica().await;
        world.db.until("not exists (select from postbox.outbox where state = 'ready')").await;
        sidecar.stop().await;
    }
    let count = if condition.contains("pending") { 2_000_000 } else { load.count };
    Load { count, ..load }.fill_outbox(&world.db, "n % 1000").await;
    world.db.run("checkpoint").await;
    let rate = rate_of(&world, "published", load).await.0;
    discard(world).await;
    rate
}
