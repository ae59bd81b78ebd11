//! The counts that upkeep folds together on PostgreSQL.

use crate::support::*;

#[tokio::test]
async fn one_slow_fold_does_not_keep_a_late_commit_out_of_the_counts_for_long() {
    let world = World::new().await;
    world.start_inbox("").await.stop().await;
    let log = async |at: &str| {
        let entry = format!("select {at}, id, 1, 'accepted' from postbox.inboxes");
        world.db.run(&format!("insert into postbox.outcomes (at, inbox_id, count, outcome) {entry}")).await
    };
    log("now()").await;
    let slow =
        "create function slow() returns trigger language plpgsql as 'begin perform pg_sleep(3); return new; end';
                create trigger slow before update on postbox.tallies for each row
                when (old.accepted = 0 and new.accepted = 1) execute function slow()";
    world.db.run(slow).await;
    let _sidecar = world.start_inbox("").await;
    world.db.until("(select accepted = 1 from postbox.tallies)").await;
    // As from a batch whose commit has waited for a standby.
    log("now() - interval '1 minute'").await;
    world.db.until("(select pending = 2 from postbox.status)").await;
}
