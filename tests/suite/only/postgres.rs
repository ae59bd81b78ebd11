//! PostgreSQL's own settings, types and machinery.

use super::servers::access::{FLOW, whole_flow};
use crate::{
    claims::{QUICK, SLOW, reserved},
    intake::numbered,
    ordering::{ORDERED, keyed},
    support::*,
};
use rustix::process::Signal;
use serde_json::json;
use sqlx::postgres::PgListener;
use std::{
    process::{Command, Stdio},
    time::Duration,
};
use url::Url;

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

#[tokio::test]
async fn no_setting_or_savepoint_lets_a_claim_commit_without_complete() {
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
async fn the_claim_timeout_keeps_a_stricter_limit_and_ends_with_the_transaction() {
    let (world, _sidecar) = reserved(&format!("claim_timeout = '300ms'\n{SLOW}")).await;
    world.publish([message("1", "{}")]).await;
    world.until_stored(2).await;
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
async fn one_keys_long_line_is_not_read_for_other_keys() {
    let world = World::new().await;
    let sidecar = world.start_inbox(ORDERED).await;
    world.publish((0..10_000).map(|n| keyed(n, "a key that is as long as a tenant and a UUID are"))).await;
    sidecar.until_metric(&["accepted"], 10_000).await;
    world.db.kill_next("blocks its key").await;
    sidecar.stop().await;
    world.db.run("analyze").await;
    let sidecar = world.replica().await;
    world.publish((0..100).map(|n| keyed(format!("other {n}"), n))).await;
    sidecar.until_metric(&["accepted"], 100).await;
    let worker = world.connect().await;
    worker.run("select postbox.complete_all(array_agg(id)) from postbox.claim('orders', 100)").await;
    world.db.until("not exists (select from postbox.vacated)").await;

    // A session reports what it has read when it ends.
    drop((sidecar, worker));
    world.db.until("(select count(*) = 1 from pg_stat_activity where datname = current_database())").await;
    let read = "select idx_tup_read from pg_stat_user_indexes where indexrelname = 'unfinished_pkey'";
    assert!(world.db.value::<i64>(read).await < 200_000);
}

#[tokio::test]
async fn its_own_commits_are_synchronous_whatever_the_default() {
    let world = World::new().await;
    world.start_inbox("").await.stop().await;
    world
        .db
        .run(
            "create table seen (setting text);
                  create function note() returns trigger language plpgsql as
                    $$ begin insert into public.seen values (current_setting('synchronous_commit'));
                       return null; end $$;
                  create constraint trigger note after insert on postbox.messages initially deferred
                    for each row execute function note()",
        )
        .await;
    for (n, default) in ["off", "remote_apply"].into_iter().enumerate() {
        world.db.run(&format!("alter database {} set synchronous_commit = {default}", world.queue)).await;
        let _sidecar = world.replica().await;
        world.publish(numbered(n..n + 1)).await;
        world.until_stored(n + 1).await;
    }
    assert_eq!(world.db.column::<String>("table seen").await, ["on", "remote_apply"]);
}

#[tokio::test]
async fn send_takes_every_type_of_payload_and_headers() {
    let world = World::new().await;
    let _sidecar = world.start_outbox("").await;
    world
        .db
        .run(
            r#"
        select postbox.send('events', '{"a":  1}'::json, headers => '{}'::json);
        select postbox.send('events', '{"a":  2}'::jsonb, headers => '{}'::jsonb);
        select postbox.send('events'::varchar, 'words'::varchar, content_type => 'text/plain',
                            headers => null::varchar);
        select postbox.send_bytes('events', '\x00ff');
        insert into postbox.outbox (outbox, payload) values ('events', '[5]');
        insert into postbox.outbox (outbox, payload_bytes, message_id, content_type, routing_key, headers, state,
                                    attempts)
        values ('events', '', null, '', '', 'null', null, null)"#,
        )
        .await;
    let received = world.amqp.receive(&world.queue, 6).await;
    let received: Vec<_> =
        received.iter().map(|d| (&d.data[..], d.properties.content_type().as_ref().unwrap().as_str())).collect();
    let (json, bytes) = ("application/json", "application/octet-stream");
    let expected: [(&[u8], _); 6] = [
        (br#"{"a":  1}"#, json),
        (br#"{"a": 2}"#, json),
        (b"words", "text/plain"),
        (b"\x00\xff", bytes),
        (b"[5]", json),
        (b"", bytes),
    ];
    assert_eq!(received, expected);
}

#[tokio::test]
async fn every_table_works_under_a_publication_of_all_tables() {
    let world = World::new().await;
    world.start_inbox("").await.stop().await;
    let without_identity =
        "pg_class c where relnamespace = 'postbox'::regnamespace and relkind = 'r' and relreplident = 'd'
                            and not exists (select from pg_index where indrelid = c.oid and indisprimary)";
    assert_eq!(world.db.count(without_identity).await, 0);
    // As a subscriber's worker applies another server's claim.
    world
        .db
        .run("set session_replication_role = replica; insert into postbox.outcomes values (now(), 1, 1, 'done', '{1}')")
        .await;
}

#[tokio::test]
async fn it_finds_unsafe_database_settings_and_a_transaction_that_holds_back_vacuum() {
    let database = Server::new("postgres").start_with("fsync = off\nsynchronous_commit = off\nautovacuum = off").await;
    let world = World::on(&database.url, &setting("POSTBOX_TEST_AMQP_URL")).await;
    world.configure(&inbox(""));
    world.db.run("set application_name = report; begin isolation level repeatable read; select 1").await;
    let phrases = ["set fsync = on", "synchronous_commit is off", "set autovacuum = on"];
    assert!(!world.cli(&["check"]).expect(1, &phrases).stdout.contains("holds back vacuum"));
    tokio::time::sleep(std::time::Duration::from_secs(55)).await; // a transaction is long from a minute on
    until("it is reported", async || world.cli(&["check"]).stdout.contains("(report) has had a transaction open"))
        .await;
}

#[tokio::test]
#[ignore = "second tier: it installs Debian's PgBouncer"]
async fn the_whole_flow_works_through_pgbouncer_in_transaction_mode() {
    Ran::from(Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/install")).args(["debian", "pgbouncer"]))
        .expect(0, &[]);
    let mut world = World::new().await;
    let mut url = Url::parse(&world.database_url).unwrap();
    let port = free_port();
    let (settings, users) = (world.dir.join("pgbouncer.ini"), world.dir.join("users"));
    std::fs::write(&users, format!("\"postgres\" \"{}\"", url.password().unwrap())).unwrap();
    let ini = format!(
        "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
         unix_socket_dir =\n\
         auth_type = scram-sha-256\nauth_file = {}\npool_mode = transaction\ndefault_pool_size = 3\nmin_pool_size = 3\n\
         server_round_robin = 1\n",
        url.port().unwrap(),
        users.display()
    );
    std::fs::write(&settings, ini).unwrap();
    let mut command = tokio::process::Command::new("/usr/sbin/pgbouncer");
    command.args(rustix::process::geteuid().is_root().then_some("--user=nobody")).arg(settings);
    let _pgbouncer = command.stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    url.set_port(Some(port)).unwrap();
    until("PgBouncer listens", async || Db::try_connect(url.as_str()).await.is_ok()).await;

    world.database_url = url.to_string();
    world.configure(&(inbox(FLOW) + &outbox("")));
    let (sidecar, _standby) = (world.replica().await, world.replica().await);
    whole_flow(&world, &sidecar, &Db::connect(url.as_str()).await).await;
}

#[tokio::test]
async fn nothing_is_published_for_a_transaction_that_a_crash_then_loses() {
    let database = Server::new("postgres").start_with("synchronous_commit = off\nwal_writer_delay = 10s").await;
    let world = World::on(&database.url, &setting("POSTBOX_TEST_AMQP_URL")).await;
    world.start_outbox("").await.stop().await;
    world.db.run("create table sent (n int)").await;
    world.db.run("checkpoint").await;
    let sidecar = world.launch(&[("POSTBOX_FAILPOINT", "after_publish=hang")]).await;
    sidecar.until_healthy().await;
    world.db.run("insert into sent values (1); select postbox.send('events', '{}')").await;
    world.amqp.receive(&world.queue, 1).await;
    database.run("kill", &[]).await;
    database.run("start", &[]).await;
    assert_eq!(world.connect().await.count("sent").await, 1);
}

#[tokio::test]
async fn under_an_old_snapshot_a_key_keeps_its_order_without_reading_all_its_history() {
    const ROUNDS: i64 = 200;
    let world = World::new().await;
    let (_sidecar, snapshot) = (world.start_inbox(ORDERED).await, world.connect().await);
    snapshot.run("begin isolation level repeatable read; select count(*) from postbox.inboxes").await;
    for first in (0..ROUNDS).map(|round| round * 2) {
        for n in [first, first + 1] {
            world.publish([keyed(n, "a")]).await;
            world.until_stored(n as usize + 1).await;
        }
        for n in [first, first + 1] {
            assert_eq!(world.db.handle_now(10).await, [n.to_string()]);
        }
    }
    let counted = "select pg_stat_get_xact_tuples_returned('postbox.unfinished_lines'::regclass)";
    let db = world.connect().await;
    db.run("begin; set local enable_seqscan = off; set local enable_sort = off; set local enable_bitmapscan = off")
        .await;
    db.run("select postbox.line_up(1, '{1000000}', '{0:a}')").await;
    // Each round has left three entries in the index.
    assert!(db.value::<i64>(counted).await < ROUNDS * 3 - 10);
}

/// A backlog of 4,500, whose first batch waits in the database until the returned session ends.
async fn with_the_first_batch_stuck(second_batch_has: Message) -> (World, Sidecar, Db) {
    let (world, blocker) = (World::new().await, "select pg_advisory_xact_lock(47)");
    world.start_inbox("").await.stop().await;
    let holder = world.connect().await;
    holder.run(&format!("begin; {blocker}")).await;
    let wait = format!(
        "create function wait() returns trigger language plpgsql as $$ begin execute '{blocker}'; return new; end $$;
         create trigger wait before insert on postbox.messages for each row when (new.payload = 'original')
         execute function wait()"
    );
    world.db.run(&wait).await;
    let first = [message("first", "original")].into_iter().chain(numbered(1..2000));
    world.publish(first.chain([second_batch_has]).chain(numbered(2001..4500))).await;
    // The upkeep registers the inbox as it starts, which would wait for the stuck batch and hold up the next.
    world.cli(&["pause", "orders"]).expect(0, &[]);
    let sidecar = world.start_inbox("retry.max_attempts = 7").await;
    world.db.until("(select max_attempts = 7 from postbox.inboxes)").await;
    world.cli(&["resume", "orders"]).expect(0, &[]);
    until("all are delivered", async || world.amqp.counts(&world.queue).await.0 == 0).await;
    (world, sidecar, holder)
}

#[tokio::test]
async fn a_batch_that_commits_early_is_not_acked_before_the_one_ahead_of_it() {
    let (world, mut sidecar, holder) = with_the_first_batch_stuck(message("other", "{}")).await;
    world.until_stored(2000).await;
    tokio::time::sleep(Duration::from_millis(500)).await;
    sidecar.signal(Signal::KILL);
    sidecar.exited().await;
    drop(holder);
    let _sidecar = world.replica().await;
    world.until_stored(4500).await;
}

#[tokio::test]
async fn a_conflict_does_not_overtake_its_original_in_the_batch_ahead() {
    let (world, _sidecar, holder) = with_the_first_batch_stuck(message("first", "altered")).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    drop(holder);
    world.until_stored(4499).await;
    assert_eq!(
        world.db.column::<String>("select convert_from(payload, 'UTF8') from postbox.quarantine").await,
        ["altered"]
    );
}

#[tokio::test]
async fn a_standby_keeps_one_connection_and_opens_others_when_it_takes_over() {
    let mut world = World::new().await;
    let active = world.start_inbox(ORDERED).await;
    world.database_url += "?application_name=standby";
    let _standby = world.start_inbox(ORDERED).await;
    let sessions = "pg_stat_activity where application_name = 'standby' and datname = current_database()";
    assert!(world.db.count(sessions).await > 1);
    until("it has closed the others", async || world.db.count(sessions).await == 1).await;
    active.stop().await;
    world.publish([keyed(1, "a")]).await;
    world.until_stored(1).await;
}

#[tokio::test]
async fn an_applications_transaction_notifies_nobody_and_so_can_commit_in_two_phases() {
    let database = Server::database().start_with("max_prepared_transactions = 1").await;
    let world = World::on(&database.url, &setting("POSTBOX_TEST_AMQP_URL")).await;
    let _sidecar = world.start(&(inbox(ORDERED) + &outbox(""))).await;
    world.publish([keyed("1", "a"), keyed("2", "a")]).await;
    world.until_stored(2).await;
    let claim = world.db.claim().await;
    world.db.send(json!({"message_id": "3", "headers": {"key": "a"}})).await;
    world.db.run(&format!("{}; prepare transaction 'both'", world.db.completing(&[claim.id]))).await;
    world.db.run("commit prepared 'both'").await;
    assert_eq!([world.db.handle().await.message_id, world.db.handle().await.message_id], ["2", "3"]);
}

#[tokio::test]
async fn a_node_that_turns_read_only_under_open_connections_is_left_for_the_next() {
    let demoted = Server::database().start_with("").await;
    let world = World::new().await;
    world.start_inbox("").await.stop().await;
    let urls = format!("[database]\nurl = ['{}', '{}']\n", demoted.url, world.database_url);
    let (_sidecar, first) = (world.start(&(urls + &inbox(""))).await, Db::connect(&demoted.url).await);
    world.publish(numbered(0..1)).await;
    first.until("exists (select from postbox.messages)").await;
    first.run("alter system set default_transaction_read_only = on").await;
    first.run("select pg_reload_conf()").await;
    first.until("current_setting('default_transaction_read_only')::boolean").await;
    // Each session takes the setting up in its own time.
    until("one is stored on the next node", async || {
        world.publish([message(uuid::Uuid::new_v4(), "{}")]).await;
        world.db.count("postbox.messages").await > 0
    })
    .await;
}

#[tokio::test]
async fn the_planners_statistics_keep_no_samples_of_bodies_or_headers() {
    let world = World::new().await;
    let sidecar = world.start(&(inbox("") + &outbox(""))).await;
    let private = |id: &str, n| message(id, format!("\"private {n}\"")).header("note", "private");
    world.publish((0..10).flat_map(|n| [private(&format!("event {n}"), n), private("", n)])).await;
    world.until_stored(10).await;
    world.db.until("(select count(*) = 10 from postbox.quarantine)").await;
    sidecar.stop().await;
    world.db.fill_with(0..10, "payload, headers", r#"'"private"', '{"note": "private"}'"#).await;
    world.db.run("analyze").await;
    let columns_with = async |text: &str| {
        let (samples, hex) = ("concat(most_common_vals, histogram_bounds)", hex::encode(text));
        let found = format!("from pg_stats where schemaname = 'postbox' and {samples} ~ '{text}|{hex}'");
        world.db.column::<String>(&format!("select tablename || '.' || attname {found}")).await
    };
    assert!(columns_with("event").await.contains(&"messages.message_id".into()));
    assert_eq!(columns_with("private").await, [""; 0]);
}
