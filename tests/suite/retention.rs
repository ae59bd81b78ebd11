//! What pruning removes, and what it never does.

use crate::support::*;
use std::time::{Duration, Instant};

#[tokio::test]
async fn pruning_removes_only_what_has_been_finished_for_long_enough() {
    let world = World::new().await;
    let sidecar = world
        .start_inbox("ordering_key = 'header:key'\nkeep_payloads = '1h'\nkeep_ids = '1d'\nretry.first = '1h'")
        .await;
    let keyed = |id: &str, key: &str| message(id, "{}").header("key", key);
    let hours = |count: u64| {
        world.db.engine.pick(format!("interval '{count}h'"), format!("{count} * 3600000"), format!("{count} * 3600000"))
    };
    let pass = async |count| {
        world.db.until("not exists (select from postbox.outcomes)").await;
        world.db.run(&format!("update postbox.finished set since = since - {}", hours(count))).await;
    };
    world
        .publish([
            keyed("old", "1"),
            keyed("dead", "2"),
            keyed("held", "2"),
            keyed("waiting", "3"),
            keyed("young", "4"),
            message("", "{}"),
        ])
        .await;
    world.until_stored(5).await;
    // How long ago a message arrived is beside the point.
    world.db.run(&format!("update postbox.messages set received_at = received_at - {}", hours(9000))).await;
    world.db.handle().await;
    world.db.kill_next("needs a person").await;
    let claim = world.db.claim().await;
    world.db.run("rollback").await;
    world.db.report("fail", &claim, "'later'").await;
    pass(2).await;
    world
        .db
        .until("(select payload is null and headers is null from postbox.inbox_messages where message_id = 'old')")
        .await;

    world.publish([keyed("old", "1"), Message { body: b"other".into(), ..keyed("old", "1") }]).await;
    sidecar.until_metric(&["quarantined_total", "conflict"], 1).await;
    assert_eq!(sidecar.metric(&["duplicate"]).await, Some(1.0));
    world.db.handle().await;
    world.publish([keyed("ready", "5")]).await;
    world.until_stored(6).await;
    pass(23).await;
    world.db.until("(select count(*) = 5 and count(payload) = 4 from postbox.inbox_messages)").await;
    let left = world
        .db
        .column::<String>(
            "select message_id || ' ' || case when payload is null then 'false' else 'true' end \
            from postbox.inbox_messages order by id",
        )
        .await;
    assert_eq!(left, ["dead true", "held true", "waiting true", "young false", "ready true"]);
    assert_eq!(world.db.count("postbox.quarantined_messages").await, 2);

    // A replay after keep_ids runs again.
    world.publish([keyed("old", "1")]).await;
    world.until_stored(6).await;
}

#[tokio::test]
async fn retention_starts_when_the_claim_commits() {
    let world = World::new().await;
    let _sidecar = world.start_inbox("keep_ids = '2s'").await;
    world.publish([message("slow", "{}")]).await;
    let slow = world.db.claim().await;
    world.db.run(&world.db.completing(&[slow.id])).await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    let committed = Instant::now();
    world.db.run("commit").await;
    world.until_stored(0).await;
    assert!(committed.elapsed() >= Duration::from_secs(2));
    world.db.until("not exists (select from postbox.finished)").await;
}

#[tokio::test]
async fn a_conflict_admitted_as_new_stays_a_duplicate_after_its_original_is_pruned() {
    let world = World::new().await;
    let sidecar = world.start_inbox("keep_ids = '1s'").await;
    world.publish([message("1", "first"), message("1", "second")]).await;
    world.db.until("exists (select from postbox.quarantined_messages)").await;
    world.cli(&["retry", "1", "--as-new"]).expect(0, &[]);
    world.db.handle().await;
    world.until_stored(1).await;
    world.publish([message("1", "second")]).await;
    sidecar.until_metric(&["duplicate"], 1).await;
}
