//! Other tools of this kind, on PostgreSQL: pg-transactional-outbox and pgmq.

use crate::{
    support::*,
    workload::{Load, add_stock},
};
use std::{process::Command, sync::OnceLock};

pub const OUTBOX: &str = "pg-transactional-outbox";
pub const PGMQ: [&str; 2] = ["pgmq read + delete", "pgmq pop"];

static DIRECTORY: OnceLock<String> = OnceLock::new();

pub fn install() {
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/install-peers"));
    DIRECTORY.set(Ran::from(&mut script).expect(0, &[]).stdout.trim().into()).unwrap();
}

/// The contenders, without the peers unless they were asked for.
pub fn among<'a>(names: &[&'a str], load: Load) -> Vec<&'a str> {
    let wanted = DIRECTORY.get().is_some() && load.server.is_none();
    names.iter().copied().filter(|name| wanted || *name != OUTBOX && !PGMQ.contains(name)).collect()
}

/// Messages a second. For `ingest` and `through` the queue has them already.
pub async fn outbox(world: &World, stage: &str, load: Load) -> f64 {
    add_stock(&world.db).await;
    let directory = DIRECTORY.get().unwrap();
    let mut node = Command::new(format!("{directory}/node"));
    node.env("NODE_PATH", format!("{directory}/node_modules"))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/peer.cjs"))
        .args([stage, &load.count.to_string(), &world.queue, &world.database_url, &world.amqp_url]);
    Ran::from(&mut node).expect(0, &[]).stdout.trim().parse().unwrap()
}

/// Fills a queue, and returns the statements that take and finish `rows` of its messages.
pub async fn pgmq(world: &World, mode: &str, rows: usize, count: usize) -> [String; 2] {
    world.db.run(&std::fs::read_to_string(format!("{}/pgmq.sql", DIRECTORY.get().unwrap())).unwrap()).await;
    let fill = format!(
        "select pgmq.create('q'); insert into pgmq.q_q (vt, message)
         select now(), jsonb_build_object('p', repeat('x', 248)) from generate_series(1, {count})"
    );
    world.db.run(&fill).await;
    let (columns, delete) = match rows {
        1 => ("msg_id as id, message", "select pgmq.delete('q', :id::bigint);"),
        _ => (
            "array_agg(msg_id)::text as ids, sum(length(message::text))",
            "select count(*) from pgmq.delete('q', :ids::bigint[]);",
        ),
    };
    match mode == PGMQ[0] {
        true => [format!("select {columns} from pgmq.read('q', 30, {rows}) \\gset"), delete.into()],
        false => [format!("select {columns} from pgmq.pop('q', {rows}) \\gset"), String::new()],
    }
}
