//! The application's side on MySQL, MariaDB and SQLite, where a claim takes a ticket first.

use crate::{
    broker::install,
    report::compare,
    support::*,
    workload::{Load, add_stock, discard, fill_inbox},
};
use futures_util::future::join_all;
use std::time::Instant;

pub async fn claim(load: Load) {
    for (rows, count) in [(1, 4000), (100, 60_000)] {
        let names = ["empty transaction", "postbox", "postbox, 1,000 keys"];
        compare(&format!("Claim {rows}, mutate and complete, messages"), &names, async |name| {
            let world = load.world().await;
            install(&world, &inbox(""));
            add_stock(&world.db).await;
            fill_inbox(&world.db, count * 3 / 2, "ready", name.contains("keys").then_some(1000)).await;
            let (sidecar, connections) = (world.replica().await, world.db.engine.pick(4, 4, 1));
            let workers = join_all((0..connections).map(|_| world.connect())).await;
            let began = Instant::now();
            join_all(workers.iter().map(|db| work(db, name != names[0], rows, count / connections))).await;
            let rate = count as f64 / began.elapsed().as_secs_f64();
            drop((sidecar, workers));
            discard(world).await;
            rate
        })
        .await;
    }
}

async fn work(db: &Db, claims: bool, rows: usize, count: usize) {
    let mut done = 0;
    while done < count {
        let (taken, complete) = if claims {
            let ids: Vec<_> = db.claim_now(rows).await.iter().map(|claim| claim.id).collect();
            (ids.len(), db.completing(&ids))
        } else {
            db.run(&db.beginning("begin; select 1")).await;
            (rows, "select 1".into())
        };
        if taken > 0 {
            db.run(&format!("update stock set available = available - 1 where sku = {}", fastrand::u32(..1000))).await;
            db.run(&complete).await;
            db.run("commit").await;
            done += taken;
        }
    }
}
