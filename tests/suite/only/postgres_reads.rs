//! How much PostgreSQL has to read under a backlog, counted in rows.

use crate::{intake::numbered, support::*};
use serde_json::json;

#[tokio::test]
async fn a_claim_does_not_read_the_backlog() {
    let world = World::new().await;
    let _sidecar = world.start_inbox("").await;
    world.publish(numbered(0..20_000)).await;
    world.until_stored(20_000).await;
    for statistics in ["select", "analyze"] {
        world.db.run(statistics).await;
        let worker = world.connect().await;
        let claim = worker.claim().await;
        worker.run(&worker.completing(&[claim.id])).await;
        let read = "select sum(seq_tup_read + idx_tup_fetch) from pg_stat_xact_user_tables";
        let read: i64 = worker.value(read).await;
        assert!((1..1000).contains(&read), "{read} rows after `{statistics}`");
        worker.run("commit").await;
    }
}

#[tokio::test]
async fn under_an_old_snapshot_the_relay_does_not_read_all_the_scheduled_rows_that_it_has_deleted() {
    const HISTORY: usize = 10_000;
    let world = World::new().await;
    let (sidecar, snapshot) = (world.start_outbox("").await, world.connect().await);
    snapshot.run("begin isolation level repeatable read; select count(*) from postbox.outbox").await;
    world.db.fill_with(0..HISTORY, "payload, deliver_at", "'{}', now()").await;
    sidecar.until_metric(&["published"], HISTORY).await;
    for n in 1..=200 {
        world.db.fill_with(0..1, "payload, deliver_at", "'{}', now()").await;
        sidecar.until_metric(&["published"], HISTORY + n).await;
    }
    sidecar.stop().await;
    drop(snapshot);
    world.db.until("(select count(*) = 1 from pg_stat_activity where datname = current_database())").await;
    let read = "select idx_tup_read from pg_stat_user_indexes where indexrelname = 'outbox_aside'";
    let read: usize = world.db.value(read).await;
    assert!((HISTORY..200 * HISTORY).contains(&read), "{read} entries");
}

#[tokio::test]
async fn the_relay_does_not_read_the_backlog_at_each_fetch() {
    const BACKLOG: usize = 30_000;
    let world = World::new().await;
    world.start_outbox("").await.stop().await;
    world.db.fill_with(0..BACKLOG, "payload, deliver_at", "'{}', now() + interval '1 day'").await;
    let sidecar = world.replica().await;
    for n in 1..=100 {
        world.db.send(json!({})).await;
        sidecar.until_metric(&["published"], n).await;
    }
    // A session reports what it has read when it ends.
    sidecar.stop().await;
    world.db.until("(select count(*) = 1 from pg_stat_activity where datname = current_database())").await;
    let read = "select seq_tup_read + idx_tup_fetch from pg_stat_user_tables where relname = 'outbox'";
    let read: usize = world.db.value(read).await;
    assert!((100..25 * BACKLOG).contains(&read), "{read} rows for 100 fetches");
}
