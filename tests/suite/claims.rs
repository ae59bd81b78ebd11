//! What becomes of a claim, for each thing that an application can do with it.

use crate::support::*;
use futures_util::future::join_all;

pub const QUICK: &str = "retry = { max_attempts = 3, first = '50ms' }";
pub const SLOW: &str = "retry = { first = '1h' }";

/// An inbox with the message EVT-47, and 19 in stock.
pub async fn reserved(settings: &str) -> (World, Sidecar) {
    let world = World::new().await;
    world
        .db
        .run(
            "create table stock (available int, constraint stock_is_there check (available >= 0)); insert into \
        stock values (19)",
        )
        .await;
    let sidecar = world.start_inbox(settings).await;
    world.publish([message("EVT-47", r#"{"units": 20}"#)]).await;
    world.until_stored(1).await;
    (world, sidecar)
}

pub async fn errors(world: &World) -> Vec<String> {
    world.db.column("select outcome || ' ' || coalesce(error, '-') from postbox.inbox_attempts order by at").await
}

#[tokio::test]
async fn complete_commits_with_the_mutation() {
    let (world, sidecar) = reserved("").await;
    let (worker, other) = (world.connect().await, world.connect().await);
    let claim = worker.claim().await;
    worker.run(&format!("update stock set available = 12; {}", worker.completing(&[claim.id]))).await;
    // On SQLite a second worker waits for the first.
    assert!(other.engine == Engine::Sqlite || other.claim_now(1).await.is_empty());
    assert!(!other.state_of("EVT-47").await.starts_with("done"));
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
        world
            .db
            .refuses(
                "update stock set available = available - 20",
                world.db.engine.pick("check constraint", "stock", "CHECK constraint"),
            )
            .await;
        world.db.run("rollback").await;
        assert!(world.db.report("fail", &claim, "'insufficient stock'").await);
        assert!(!world.db.report("fail", &claim, "'said twice'").await);
    }
    assert_eq!(world.db.state_of("EVT-47").await, "dead/3");
    assert_eq!(world.db.value::<i32>("select available from stock").await, 19);
    assert_eq!(errors(&world).await, ["failed insufficient stock"; 3]);
    let times = format!("select {} from postbox.inbox_attempts order by at", world.db.seconds("at"));
    let gaps: Vec<_> = world.db.column::<f64>(&times).await.windows(2).map(|pair| pair[1] - pair[0]).collect();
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
        worker.run(&format!("update stock set available = 0; {}", worker.completing(&[claim.id]))).await;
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
    world
        .db
        .refuses(&world.db.reporting("defer", &claim, world.db.engine.pick("'NaN'", "-1", "null")), "from 0 seconds")
        .await;
    assert!(world.db.report("defer", &claim, "0").await);
    assert_eq!(world.db.handle().await.attempt, 1);
}

#[tokio::test]
async fn a_report_while_the_claim_is_held_is_an_error() {
    let (world, _sidecar) = reserved("retry = { first = '0s' }").await;
    for (verb, argument) in [("fail", "'x'"), ("reject", "'x'"), ("defer", "1")] {
        for completed in [false, true] {
            let claim = world.db.claim().await;
            world.db.run(&world.db.completing(&[claim.id][..completed.into()])).await;
            world.db.refuses(&world.db.reporting(verb, &claim, argument), "roll back first").await;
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
    let report_all = async || {
        for (verb, argument) in [("fail", "'late'"), ("reject", "'late'"), ("defer", "60")] {
            assert!(!world.db.report(verb, &first, argument).await);
        }
    };
    // Every write waits for SQLite's one writer, so there the report comes between the ticket and the claim.
    let second = match world.db.engine {
        Engine::Sqlite => {
            world.db.until_state("EVT-47", "ready/1").await;
            let ticket = worker.next("orders", 1).await.unwrap().unwrap();
            report_all().await;
            assert_eq!(worker.value::<i64>(&format!("begin immediate; {}", worker.claiming(&ticket))).await, first.id);
            first.clone()
        }
        _ => {
            let second = worker.claim().await;
            report_all().await;
            second
        }
    };
    worker.complete(&second).await;
    report_all().await;
    assert_eq!(world.db.state_of("EVT-47").await, "done/1");
}

#[tokio::test]
async fn an_unknown_inbox_is_an_error_that_lists_the_known() {
    let (world, _sidecar) = reserved("").await;
    let [postgres, mysql, sqlite] =
        ["select * from postbox.claim(X)", "call postbox_next(X)", "insert into postbox_next values (X, 't')"];
    let call = world.db.engine.pick(postgres, mysql, sqlite);
    world.db.refuses(&call.replace('X', "'Orders', 1"), "; known inboxes: orders").await;
    world.db.refuses(&call.replace('X', "'orders', 0"), "at least 1").await;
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
    let (_sidecar, db) = (world.start_inbox("").await, &world.db);
    world.publish((0..5).map(|n| message(n, "{}"))).await;
    world.until_stored(5).await;
    let ids: Vec<_> = db.claim_now(100).await.iter().map(|claim| claim.id).collect();
    db.run(&format!("{}; {}; savepoint s", db.completing(&[]), db.completing(&[ids[3], ids[0]]))).await;
    db.refuses(&db.completing(&[ids[1], ids[0]]), "completed it already").await;
    db.run(&format!("rollback to s; {}; {}; commit", db.completing(&[ids[2]]), db.completing(&[ids[1], ids[4]]))).await;
    assert_eq!(db.count("postbox.inbox_messages where state = 'done'").await, 5);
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
    assert_eq!((batch.len(), batch[0].attempt), (1, 2));
    assert!(world.db.engine != Engine::Postgres || world.db.count("postbox.claim('orders')").await == 0);
}

#[tokio::test]
async fn workers_at_any_isolation_level_do_not_abort_each_other_into_dead_letters() {
    for level in ["repeatable read", "serializable"] {
        let world = World::new().await;
        world.db.run("create table effects (message_id text)").await;
        // SQLite has no levels, and a ticket whose worker waits long for the write lock counts as an attempt.
        let retry = format!("retry = {{ max_attempts = {}, first = '10ms' }}", world.db.engine.pick(4, 4, 100));
        let _sidecar = world.start_inbox(&format!("ordering_key = 'header:key'\n{retry}")).await;
        world.publish((0..600).map(|n| message(n, "{}").header("key", &(n % 40).to_string()))).await;
        let (world, begin) = (&world, &format!("begin isolation level {level}"));
        let work = async || {
            let db = world.connect().await;
            until_worked_off("all is handled", async || {
                loop {
                    let Ok(batch) = db.try_claim(begin, 1).await else { break };
                    let Some(Claim { id, message_id, .. }) = batch.first() else { break };
                    if db
                        .attempt(&format!(
                            "insert into effects values ('{message_id}'); {}; commit",
                            db.completing(&[*id])
                        ))
                        .await
                        .is_err()
                    {
                        break;
                    }
                }
                let _ = db.attempt("rollback").await;
                assert_eq!(db.count("postbox.inbox_messages where state = 'dead'").await, 0);
                db.count("effects").await >= 600
            })
            .await;
        };
        join_all((0..8).map(|_| work())).await;
        assert_eq!(world.db.row::<i64>("select count(*), count(distinct message_id) from effects").await, [600, 600]);
    }
}

#[tokio::test]
async fn a_claim_that_commits_without_complete_is_never_handled_twice() {
    let (world, _sidecar) = reserved("retry = { first = '0s' }").await;
    let db = &world.db;
    let claim = db.claim().await;
    db.run(&format!("update stock set available = 0; savepoint s; {}; rollback to s", db.completing(&[claim.id])))
        .await;
    if db.engine == Engine::Mysql {
        // Nothing can run at its commit. The message is dead instead.
        db.run("commit").await;
        db.until_state("EVT-47", "dead/1").await;
        assert!(!db.report("fail", &claim, "'again'").await && db.claim_now(1).await.is_empty());
        world.cli(&["list", "dead"]).expect(0, &["committed without postbox_complete"]);
        world.cli(&["retry", "EVT-47"]).expect(0, &[]);
    } else {
        db.refuses("commit", db.engine.pick("claimed without postbox.complete", "", "FOREIGN KEY")).await;
        db.run("rollback").await;
        db.until_state("EVT-47", "ready/1").await;
        assert_eq!(db.value::<i32>("select available from stock").await, 19);
    }

    let in_autocommit = match db.engine {
        Engine::Postgres => "select * from postbox.claim('orders')".into(),
        _ => db.claiming(&db.next("orders", 1).await.unwrap().unwrap()),
    };
    db.refuses(&in_autocommit, db.engine.pick("claimed without postbox.complete", "not in autocommit", "FOREIGN KEY"))
        .await;
    db.handle().await;
    db.refuses(&format!("begin; {}", db.completing(&[claim.id])), "has not claimed it").await;
}

#[tokio::test]
async fn a_session_that_idles_on_a_claim_is_ended_or_on_sqlite_reported() {
    let (world, sidecar) = reserved(&format!("claim_timeout = '300ms'\n{SLOW}")).await;
    let worker = world.connect().await;
    let claim = worker.claim().await;
    if worker.engine == Engine::Sqlite {
        // No process can end another's transaction. What arrives meanwhile stays with the broker.
        world.publish([message("2", "{}")]).await;
        sidecar.until_state("database", "keeping a write transaction open").await;
        drop(worker);
        world.until_stored(2).await;
        world.db.until_state("EVT-47", "waiting/1").await;
    } else {
        world.db.until_state("EVT-47", "waiting/1").await;
        assert!(worker.attempt(&format!("{}; commit", worker.completing(&[claim.id]))).await.is_err());
    }
}

#[tokio::test]
async fn retries_and_new_messages_take_turns() {
    // A bookmark lasts 100 ms, and a rollback undoes it.
    for (milliseconds, commits) in [(0, true), (150, true), (150, false)] {
        let world = World::new().await;
        let _sidecar = world.start_inbox("retry.first = '0s'").await;
        world.publish((0..12).map(|n| message(n, "{}"))).await;
        world.until_stored(12).await;
        let failed = world.db.claim_now(6).await;
        world.db.run("rollback").await;
        for claim in &failed {
            assert!(world.db.report("fail", claim, "'once'").await);
        }
        let (worker, mut retries) = (world.connect().await, Vec::new());
        for n in 0..6 {
            let claim = worker.claim().await;
            retries.push(claim.attempt > 1);
            tokio::time::sleep(std::time::Duration::from_millis(milliseconds)).await;
            if commits || n == 2 {
                worker.complete(&claim).await;
            } else {
                worker.run("rollback").await;
                worker.report("fail", &claim, "'again'").await;
            }
        }
        assert!(retries.chunks(3).all(|three| three.contains(&true) && three.contains(&false)), "{retries:?}");
    }
}

#[tokio::test]
async fn a_worker_that_is_slow_to_use_its_ticket_loses_no_attempt() {
    let (world, _sidecar) = reserved("retry = { max_attempts = 1 }").await;
    let db = &world.db;
    let claim = match db.engine {
        Engine::Postgres => "select * from postbox.claim('orders')".into(), // it has no tickets
        _ => {
            let ticket = db.next("orders", 1).await.unwrap().unwrap();
            db.until_state("EVT-47", "dead/1").await;
            db.claiming(&ticket)
        }
    };
    let claimed = db.run(&format!("{}; {claim}", db.beginning("begin"))).await.remove(0);
    assert_eq!(claimed.named::<i32>("attempt"), 1);
    db.run(&format!("{}; commit", db.completing(&[claimed.named("id")]))).await;
    assert_eq!(db.state_of("EVT-47").await, "done/0");
}
