//! The whole way in: from the broker to the commit of each message's business change.

use crate::{
    baselines,
    broker::install,
    peers,
    report::compare,
    support::*,
    workload::{Load, add_stock, discard},
};
use futures_util::future::join_all;
use sqlx::{Connection, PgConnection};
use std::{
    cell::Cell,
    time::{Duration, Instant},
};

pub async fn through(load: Load) {
    let names = peers::among(&[peers::OUTBOX, "postbox, claim 1", "postbox, claim 100"], load);
    compare("Broker to business commit, messages", &names, async |name| {
        let (rows, count) = match name {
            peers::OUTBOX => (0, 4000),
            "postbox, claim 1" => (1, 15_000),
            _ => (100, load.count),
        };
        let (world, load) = (load.world().await, Load { count, ..load });
        baselines::publish_only(&world, load).await;
        let rate =
            if rows == 0 { peers::outbox(&world, "through", load).await } else { ours(&world, rows, count).await };
        let reserved = world.db.value::<i64>("select sum(1e9 - available)::bigint from stock").await;
        // The peer stops as its last handler returns, before the last few commits.
        assert!(reserved / 7 >= count as i64 - if rows == 0 { 100 } else { 0 }, "{name} reserved {reserved}");
        discard(world).await;
        rate
    })
    .await;
}

async fn ours(world: &World, rows: i64, count: usize) -> f64 {
    install(world, &inbox(""));
    add_stock(&world.db).await;
    let (began, left) = (Instant::now(), Cell::new(count));
    let _sidecar = world.launch(&[]).await;
    join_all((0..4).map(|_| async {
        let mut db = PgConnection::connect(&world.database_url).await.unwrap();
        while left.get() > 0 {
            match handle(&mut db, rows).await.unwrap() {
                0 => tokio::time::sleep(Duration::from_millis(5)).await,
                handled => left.set(left.get() - handled),
            }
        }
    }))
    .await;
    count as f64 / began.elapsed().as_secs_f64()
}

async fn handle(db: &mut PgConnection, rows: i64) -> sqlx::Result<usize> {
    let mut transaction = db.begin().await?;
    let claim = sqlx::query_as("select id, payload_text from postbox.claim('orders', $1)");
    let claimed: Vec<(i64, String)> = claim.bind(rows).fetch_all(&mut *transaction).await?;
    let (ids, (skus, units)): (Vec<i64>, (Vec<i32>, Vec<i64>)) = (claimed.iter())
        .map(|(id, text)| {
            let order: serde_json::Value = serde_json::from_str(text).unwrap();
            (*id, (order["sku"].as_str().unwrap()[4..].parse::<i32>().unwrap(), order["units"].as_i64().unwrap()))
        })
        .unzip();
    let statements = match ids[..] {
        [] => Vec::new(),
        [id] => vec![
            sqlx::query("update stock set available = available - $2 where sku = $1").bind(skus[0]).bind(units[0]),
            sqlx::query("select postbox.complete($1)").bind(id),
        ],
        _ => vec![
            // In one order, so that workers do not deadlock.
            sqlx::query("select count(*) from (select from stock where sku = any ($1) order by sku for update) s")
                .bind(&skus),
            sqlx::query(
                "update stock set available = available - o.units
                 from (select sku, sum(units) as units from unnest($1, $2) o (sku, units) group by sku) o
                 where stock.sku = o.sku",
            )
            .bind(&skus)
            .bind(&units),
            sqlx::query("select postbox.complete_all($1)").bind(&ids),
        ],
    };
    for statement in statements {
        statement.execute(&mut *transaction).await?;
    }
    transaction.commit().await?;
    Ok(ids.len())
}
