//! The application's side, driven by pgbench on four connections with prepared statements.

use crate::{
    broker::install,
    peers,
    report::compare,
    support::*,
    workload::{Load, add_stock, discard, fill_inbox},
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

pub async fn shop(sections: &str) -> World {
    let world = Load::USUAL.world().await;
    install(&world, sections);
    add_stock(&world.db).await;
    world
}

/// Messages a second.
pub fn claims(world: &World, rows: usize, count: usize) -> f64 {
    let statements = match rows {
        1 => ["select id, payload_text from postbox.claim('orders') \\gset", MUTATE, "select postbox.complete(:id);"],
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
    let [take, finish] = match rows {
        1 => [
            "select id, payload from jobs order by id limit 1 for update skip locked \\gset",
            "delete from jobs where id = :id;",
        ],
        _ => [
            "select array_agg(id)::text as ids, sum(length(payload::text))
             from (select * from jobs order by id limit 100 for update skip locked) j \\gset",
            "delete from jobs where id = any (:ids);",
        ],
    };
    pgbench(world, &[take, MUTATE, finish], count / rows * 2 / 3) * rows as f64
}

pub async fn claim() {
    for (rows, count) in [(1, 12_000), (100, 200_000)] {
        let others = ["empty transaction", "SKIP LOCKED and DELETE", peers::PGMQ[0], peers::PGMQ[1]];
        let names = peers::among(&[&others[..], &["postbox", "postbox, 1,000 keys"]].concat(), Load::USUAL);
        compare(&format!("Claim {rows}, mutate and complete, messages"), &names, async |name| {
            let world = shop(&inbox("")).await;
            let rate = match name {
                "empty transaction" => pgbench(&world, &["select 1;", MUTATE, "select 1;"], 20_000) * rows as f64,
                "SKIP LOCKED and DELETE" => hand_written(&world, rows, count * 3 / 2).await,
                _ if peers::PGMQ.contains(&name) => {
                    let [take, finish] = peers::pgmq(&world, name, rows, count * 3 / 2).await;
                    world.db.run("vacuum analyze").await;
                    pgbench(&world, &[&take, MUTATE, &finish], count / rows) * rows as f64
                }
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
    compare("One send, transactions", &["plain insert", "postbox.send"], async |name| {
        let world = shop(&outbox("")).await;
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
