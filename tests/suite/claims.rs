//! What becomes of a claim, for each thing that an application can do with it.

use crate::support::*;
use futures_util::future::join_all;
use sqlx::postgres::PgListener;

const QUICK: &str = "retry = { max_attempts = 3, first = '50ms' }";
const SLOW: &str = "retry = { first = '1h' }";

/// An inbox with the message EVT-47, and 19 in stock.
async fn reserved(settings: &str) -> (World, Sidecar) {
    let world = World::new().await;
    world.db.run("create table stock (available int check (available >= 0)); insert into stock values (19)").await;
    let sidecar = world.start_inbox(settings).await;
    world.publish([message("EVT-47", r#"{"units": 20}"#)]).await;
    world.until_stored(1).await;
    (world, sidecar)
}

async fn errors(world: &World) -> Vec<String> {
    world.db.column("select outcome || ' ' || coalesce(error, '-') from postbox.inbox_attempts order by at").await
}

#[tokio::test]
async fn complete_commits_with_the_mutation() {
    let (world, sidecar) = reserved("").await;
    let (worker, other) = (world.connect().await, world.connect().await);
    let claim = worker.claim().await;
    worker.run(&format!("update stock set available = 12; select postbox.complete({})", claim.id)).await;
    assert!(other.claim_now(1).await.is_empty());
    assert_eq!(other.state_of("EVT-47").await, "ready/0");
    worker.run("commit").await;
    assert_eq!(
        (other.state_of("EVT-47").await.as_str(), other.value("select available from stock").await),
        ("done/0", 12)
    );
    sidecar.until_metric(&["outcome=\"done\""], 1).await;
}

#[tokio::test]
async fn a_failing_mutation_changes_nothing_backs_off_and_ends_dead() {
    let (world, sidecar) = reserved("retry = { max_attempts = 3, first = '200ms' }").await;
    for attempt in 1..=3 {
        let claim = world.db.claim().await;
        assert_eq!(claim.attempt, attempt);
        world.db.refuses("update stock set available = available - 20", "check constraint").await;
        world.db.run("rollback").await;
        assert!(world.db.report("fail", &claim, "'insufficient stock'").await);
        assert!(!world.db.report("fail", &claim, "'said twice'").await);
    }
    assert_eq!(world.db.state_of("EVT-47").await, "dead/3");
    assert_eq!(world.db.value::<i32>("select available from stock").await, 19);
    assert_eq!(errors(&world).await, ["failed insufficient stock"; 3]);
    let gaps = "select date_part('epoch', at - lag(at) over (order by at)) from postbox.inbox_attempts offset 1";
    let gaps = world.db.column::<f64>(gaps).await;
    assert!(gaps[0] >= 0.19 && gaps[1] >= 0.39, "{gaps:?}");
    sidecar.until_metric(&["inbox_messages_total", "retried"], 2).await;
    sidecar.until_metric(&["inbox_messages_total", "dead"], 1).await;
    assert_eq!(world.json(&["list", "dead"])[0]["reason"], "insufficient stock");
}

#[tokio::test]
async fn a_worker_that_dies_and_calls_nothing_uses_up_its_attempts() {
    let (world, _sidecar) = reserved(QUICK).await;
    for attempt in 1..=3 {
        let worker = world.connect().await;
        let claim = worker.claim().await;
        assert_eq!(claim.attempt, attempt);
        worker.run(&format!("update stock set available = 0; select postbox.complete({})", claim.id)).await;
    }
    world.db.until_state("EVT-47", "dead/3").await;
    assert_eq!(world.db.value::<i32>("select available from stock").await, 19);
    assert_eq!(errors(&world).await, ["abandoned -"; 3]);
}

#[tokio::test]
async fn a_report_has_the_same_result_before_and_after_the_sweep() {
    for swept in [false, true] {
        for (verb, argument, state, history) in [
            ("fail", "'no stock'", "waiting/1", &["failed no stock"][..]),
            ("reject", "'unknown SKU'", "dead/1", &["rejected unknown SKU"]),
            ("defer", "3600", "waiting/0", &[]),
        ] {
            let (world, sidecar) = reserved(SLOW).await;
            let _running = if swept {
                Some(sidecar)
            } else {
                drop(sidecar);
                None
            };
            let claim = world.db.claim().await;
            world.db.run("rollback").await;
            if swept {
                world.db.until_state("EVT-47", "waiting/1").await;
            }
            assert!(world.db.report(verb, &claim, argument).await, "{verb} {swept}");
            assert_eq!(world.db.state_of("EVT-47").await, state);
            assert_eq!(errors(&world).await, history);
            assert!(world.db.claim_now(1).await.is_empty());
        }
    }
}

#[tokio::test]
async fn a_report_during_a_sweep_is_not_taken_for_late() {
    let (world, sidecar) = reserved(SLOW).await;
    sidecar.stop().await;
    let (worker, sweeper) = (world.connect().await, world.connect().await);
    let claim = worker.claim().await;
    worker.run("rollback").await;
    sweeper.run("begin; select postbox.sweep(array(select id from postbox.inboxes))").await;
    let (in_time, _) = tokio::join!(worker.report("reject", &claim, "'unknown SKU'"), async {
        world
            .db
            .until(
                "exists (select from pg_stat_activity where wait_event = 'advisory' and datname = current_database())",
            )
            .await;
        sweeper.run("commit").await
    });
    assert!(in_time);
    assert_eq!(world.db.state_of("EVT-47").await, "dead/1");
}

#[tokio::test]
async fn a_deferred_message_comes_back_with_its_attempt_refunded() {
    let (world, _sidecar) = reserved("retry = { max_attempts = 1 }").await;
    for _ in 0..3 {
        let claim = world.db.claim().await;
        world.db.run("rollback").await;
        assert_eq!((claim.attempt, world.db.report("defer", &claim, "0.05").await), (1, true));
    }
    // Even when the sweep has taken its last attempt for a failure.
    let claim = world.db.claim().await;
    world.db.run("rollback").await;
    world.db.until_state("EVT-47", "dead/1").await;
    world.db.refuses(&format!("select postbox.defer({}, 1, 'NaN')", claim.id), "from 0 seconds").await;
    assert!(world.db.report("defer", &claim, "0").await);
    assert_eq!(world.db.handle().await.attempt, 1);
}

#[tokio::test]
async fn a_report_while_the_claim_is_held_is_an_error() {
    let (world, _sidecar) = reserved("retry = { first = '0s' }").await;
    for call in ["fail({}, 'x')", "reject({}, 'x')", "defer({}, 1)"] {
        for completed in [false, true] {
            let claim = world.db.claim().await;
            world.db.run(&format!("select postbox.complete({}) where {completed}", claim.id)).await;
            let call = call.replace("{}", &format!("{}, {}", claim.id, claim.attempt));
            world.db.refuses(&format!("select postbox.{call}"), "roll back first").await;
            world.db.run("rollback").await;
        }
    }
}

#[tokio::test]
async fn a_late_report_neither_waits_for_nor_harms_a_later_attempt() {
    let (world, _sidecar) = reserved(QUICK).await;
    let first = world.db.claim().await;
    world.db.run("rollback").await;
    let worker = world.connect().await;
    let second = worker.claim().await;
    let report_all = async || {
        for (verb, argument) in [("fail", "'late'"), ("reject", "'late'"), ("defer", "60")] {
            assert!(!world.db.report(verb, &first, argument).await);
        }
    };
    report_all().await;
    worker.complete(&second).await;
    report_all().await;
    assert_eq!(world.db.state_of("EVT-47").await, "done/1");
}

#[tokio::test]
async fn a_claim_cannot_commit_without_complete() {
    let (world, _sidecar) = reserved("retry = { first = '0s' }").await;
    for before_commit in ["select", "reset all", "savepoint s; select postbox.complete({}); rollback to s"] {
        let claim = world.db.claim().await;
        world
            .db
            .run(&format!("update stock set available = 0; {}", before_commit.replace("{}", &claim.id.to_string())))
            .await;
        world.db.refuses("commit", "claimed without postbox.complete").await;
    }
    world.db.until_state("EVT-47", "ready/3").await;
    world.db.refuses("select * from postbox.claim('orders')", "claimed without postbox.complete").await;
    assert_eq!(world.db.value::<i32>("select available from stock").await, 19);

    world.db.until_state("EVT-47", "ready/4").await;
    let claim = world.db.try_claim("begin; set constraints all immediate", 1).await.unwrap().remove(0);
    world.db.complete(&claim).await;
    world.db.refuses(&format!("select postbox.complete({})", claim.id), "has not claimed it").await;
}

#[tokio::test]
async fn a_session_that_idles_on_a_claim_is_ended() {
    let (world, _sidecar) = reserved(&format!("claim_timeout = '300ms'\n{SLOW}")).await;
    let worker = world.connect().await;
    let claim = worker.claim().await;
    world.db.until_state("EVT-47", "waiting/1").await;
    assert!(worker.attempt(&format!("select postbox.complete({}); commit", claim.id)).await.is_err());

    // A stricter limit of the application's own stays, and ours ends with the transaction.
    world.publish([message("1", "{}"), message("2", "{}")]).await;
    world.until_stored(3).await;
    let limit = "current_setting('idle_in_transaction_session_timeout')";
    for (own, during) in [("250ms", "250ms"), ("1h", "300ms")] {
        world.db.run(&format!("set idle_in_transaction_session_timeout = '{own}'")).await;
        let seen = world
            .db
            .value::<String>(&format!("select {limit}, postbox.complete(id) from postbox.claim('orders')"))
            .await;
        assert_eq!([seen, world.db.value(&format!("select {limit}")).await], [during, own]);
    }
}

#[tokio::test]
async fn an_unknown_inbox_is_an_error_that_lists_the_known() {
    let (world, _sidecar) = reserved("").await;
    world.db.refuses("select * from postbox.claim('order')", "no inbox 'order'; known inboxes: orders").await;
    world.db.refuses("select * from postbox.claim('orders', 0)", "at least 1").await;
}

#[tokio::test]
async fn a_rollback_to_a_savepoint_counts_as_a_rollback() {
    let (world, _sidecar) = reserved(SLOW).await;
    let claim = world.db.try_claim("begin; savepoint handler", 1).await.unwrap().remove(0);
    world.db.run("update stock set available = 0; rollback to handler").await;
    assert!(world.db.report("fail", &claim, "'no stock'").await);
    world.db.run("commit").await;
    assert_eq!(
        (world.db.state_of("EVT-47").await.as_str(), world.db.value("select available from stock").await),
        ("waiting/1", 19)
    );
}

#[tokio::test]
async fn a_batch_completes_in_any_parts_and_only_whole() {
    let world = World::new().await;
    let _sidecar = world.start_inbox("").await;
    world.publish((0..5).map(|n| message(n, "{}"))).await;
    world.until_stored(5).await;
    let ids: Vec<_> = world.db.claim_now(100).await.iter().map(|claim| claim.id).collect();
    world
        .db
        .run(&format!(
            "select postbox.complete_all('{{}}'), postbox.complete_all(array[{}, {}]); savepoint s",
            ids[3], ids[0]
        ))
        .await;
    world
        .db
        .refuses(&format!("select postbox.complete_all(array[{}, {}])", ids[1], ids[0]), "completed it already")
        .await;
    world.db.run(&format!("rollback to s; select postbox.complete({}); savepoint s", ids[2])).await;
    world.db.refuses("set constraints all immediate", &format!("id {},{}", ids[1], ids[4])).await;
    world.db.run(&format!("rollback to s; select postbox.complete_all(array[{}, {}]); commit", ids[1], ids[4])).await;
    assert_eq!(world.db.count("postbox.inbox_messages where state = 'done'").await, 5);
}

#[tokio::test]
async fn a_poison_message_costs_its_batch_neighbours_one_attempt() {
    let world = World::new().await;
    let _sidecar = world.start_inbox(QUICK).await;
    world.publish((0..10).map(|n| message(n, "{}"))).await;
    world.until_stored(10).await;
    until("only the poison is left, and dead", async || {
        let batch = world.db.claim_now(100).await;
        assert!(batch.len() < 2 || batch.iter().all(|claim| claim.attempt == 1));
        if batch.iter().any(|claim| claim.message_id == "4") {
            world.db.run("rollback").await;
        } else if let Some(claim) = batch.first() {
            world.db.complete(claim).await;
        }
        world.db.count("postbox.inbox_messages where (state, attempts) in (('done', 1), ('dead', 3))").await == 10
    })
    .await;
    assert_eq!(world.db.state_of("4").await, "dead/3");
}

#[tokio::test]
async fn a_retry_has_its_transaction_to_itself() {
    let (world, _sidecar) = reserved("retry.first = '0s'").await;
    let claim = world.db.claim().await;
    world.db.run("rollback").await;
    world.db.report("fail", &claim, "'once'").await;
    world.publish([message("new", "{}")]).await;
    world.until_stored(2).await;
    let batch = world.db.claim_now(100).await;
    assert_eq!((batch.len(), batch[0].attempt, world.db.count("postbox.claim('orders')").await), (1, 2, 0));
}

#[tokio::test]
async fn workers_at_any_isolation_level_do_not_abort_each_other_into_dead_letters() {
    for level in ["repeatable read", "serializable"] {
        let world = World::new().await;
        world.db.run("create table effects (message_id text)").await;
        let _sidecar =
            world.start_inbox("ordering_key = 'header:key'\nretry = { max_attempts = 4, first = '10ms' }").await;
        world.publish((0..600).map(|n| message(n, "{}").header("key", &(n % 40).to_string()))).await;
        let (world, begin) = (&world, &format!("begin isolation level {level}"));
        let work = async || {
            let db = world.connect().await;
            until("all is handled", async || {
                loop {
                    let Ok(batch) = db.try_claim(begin, 1).await else { break };
                    let Some(Claim { id, message_id, .. }) = batch.first() else { break };
                    if db
                        .attempt(&format!(
                            "insert into effects values ('{message_id}'); select postbox.complete({id}); commit"
                        ))
                        .await
                        .is_err()
                    {
                        break;
                    }
                }
                db.run("rollback").await;
                assert_eq!(db.count("postbox.inbox_messages where state = 'dead'").await, 0);
                db.count("effects").await >= 600
            })
            .await;
        };
        join_all((0..8).map(|_| work())).await;
        assert_eq!(
            world.db.value::<Vec<i64>>("select array[count(*), count(distinct message_id)] from effects").await,
            [600, 600]
        );
    }
}

#[tokio::test]
async fn listeners_hear_of_new_messages_and_of_due_retries() {
    let world = World::new().await;
    let _sidecar = world.start_inbox(QUICK).await;
    let mut listener = PgListener::connect(&world.db.url).await.unwrap();
    listener.listen("postbox").await.unwrap();
    world.publish([message("1", "{}")]).await;
    for attempt in 1..=2 {
        assert_eq!(tokio::time::timeout(PATIENCE, listener.recv()).await.unwrap().unwrap().payload(), "orders");
        assert_eq!(world.db.claim_now(1).await[0].attempt, attempt);
        world.db.run("rollback").await;
    }
}

#[tokio::test]
async fn a_late_commit_below_the_floor_is_still_claimed() {
    let world = World::new().await;
    let _sidecar = world.start_inbox("ordering_key = 'header:key'").await;
    world.publish(["a", "b"].map(|id| message(id, "{}").header("key", "late"))).await;
    world.until_stored(2).await;
    let (slow, snapshot) = (world.connect().await, world.connect().await);
    let first = slow.claim().await;
    slow.run(&format!("select postbox.complete({})", first.id)).await;
    // Deleted rows that vacuum cannot remove make the front of the index slow.
    snapshot.run("begin isolation level repeatable read; select count(*) from postbox.inboxes").await;
    world
        .db
        .run(
            "insert into postbox.unfinished (id, turn, due_at, inbox_id, state)
                  select -n, nextval('postbox.turns'), now(), 1, 'ready' from generate_series(1, 100000) n;
                  delete from postbox.unfinished where id < 0",
        )
        .await;
    slow.run("commit").await;
    assert_eq!(world.db.handle().await.message_id, "b");

    world.db.until("(select max(ready_turn) from postbox.floors) > 100000").await;
    world
        .db
        .run(
            "insert into postbox.unfinished (id, turn, due_at, inbox_id, state)
                  select id, 1, now(), 1, 'ready' from postbox.messages where message_id = 'a'",
        )
        .await;
    assert_eq!(world.connect().await.handle().await.message_id, "a");
}

#[tokio::test]
async fn a_serializable_claim_that_finds_nothing_holds_nobody_up() {
    const BEGIN: &str = "begin isolation level serializable";
    let world = World::new().await;
    let _sidecar = world.start_inbox("").await;
    let [idle, first, second] = [world.connect().await, world.connect().await, world.connect().await];
    idle.run(&format!("{BEGIN}; select from postbox.claim('orders')")).await;
    world.publish([message("1", "{}"), message("2", "{}")]).await;
    world.until_stored(2).await;
    assert_eq!(first.try_claim(BEGIN, 1).await.unwrap().len(), 1);
    assert_eq!(second.try_claim(BEGIN, 1).await.unwrap().len(), 0, "serializable claims take turns");
}
