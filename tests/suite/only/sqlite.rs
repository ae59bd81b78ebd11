//! Sharing one file with the application.

use crate::{
    claims::reserved,
    intake::numbered,
    ordering::{ORDERED, keyed},
    support::*,
};
use serde_json::json;

#[tokio::test]
async fn it_says_when_it_switches_to_wal_and_changes_nothing_else() {
    let world = World::new().await;
    world.db.run("pragma user_version = 7; pragma application_id = 8; create table own (n)").await;
    world.configure(&inbox(""));
    let findings = world.cli(&["check"]);
    findings.expect(0, &["will switch the file to WAL mode"]);
    let version = findings.stdout.split("SQLite ").nth(1).unwrap().lines().next().unwrap();
    assert!(version.split('.').map(|part| part.parse().unwrap()).collect::<Vec<u32>>() >= vec![3, 51, 3]);
    let settings = "select * from pragma_journal_mode, pragma_user_version, pragma_application_id, pragma_auto_vacuum";
    assert_eq!(world.db.row::<String>(settings).await, ["delete", "7", "8", "0"]);

    world.cli(&["migrate"]).expect(0, &["Switched the file to WAL mode", "Installed"]);
    assert_eq!(world.connect().await.row::<String>(settings).await, ["wal", "7", "8", "0"]);

    // The application switches back. That fails at once while another connection is open, and a dropped one closes in
    // the background.
    let back = "select * from own; pragma journal_mode = delete";
    until("the file has left WAL mode", async || world.db.attempt(back).await.is_ok()).await;
    world.configure(&format!("[database]\nmigrate = false\n{}", inbox("")));
    world.launch(&[]).await.until_state("database", "not in WAL mode").await;
    assert!(world.start_inbox("").await.log().contains("switched the file to WAL mode"));
}

#[tokio::test]
async fn a_url_names_a_file_that_exists_or_says_to_create_it() {
    let world = World::new().await;
    for (url, code, phrase) in [
        ("sqlite:missing.db", 1, "missing.db: the file does not exist"),
        ("sqlite://my shop@home #1.db?mode=rwc", 0, "Installed"),
        ("sqlite:my%20shop@home #1.db", 0, "up to date"),
        ("sqlite::memory:", 2, "needs a file"),
        ("sqlite:app.db?immutable=1", 2, "takes only ?mode=rwc"),
    ] {
        world.configure(&format!("[database]\nurl = '{url}'\n{}", inbox("")));
        world.cli(&["migrate"]).expect(code, &[phrase]);
    }
    assert!(world.dir.join("my shop@home #1.db").exists() && !world.dir.join("missing.db").exists());
    world.configure(&inbox(""));
    world.cli(&["migrate", "--grant", "someone"]).expect(1, &["no roles"]);
}

#[tokio::test]
async fn nothing_is_acked_into_a_file_that_has_been_replaced() {
    let mut world = World::new().await;
    let sidecar = world.start_inbox("").await;
    for suffix in ["", "-wal", "-shm"] {
        std::fs::rename(world.dir.join(format!("app.db{suffix}")), world.dir.join(format!("old.db{suffix}"))).unwrap();
    }
    world.publish(numbered(0..10)).await;
    sidecar.until_state("database", "does not exist").await;
    world.db = world.connect().await;
    sidecar.until_healthy().await;
    world.until_stored(10).await;
}

#[tokio::test]
async fn a_claim_needs_foreign_keys_and_works_with_an_untrusted_schema() {
    let (world, _sidecar) = reserved("retry.first = '0s'\n[outbox.events]").await;
    world.db.run("pragma foreign_keys = off; pragma trusted_schema = off; pragma recursive_triggers = on").await;
    assert!(world.db.try_claim("begin", 1).await.unwrap_err().to_string().contains("PRAGMA foreign_keys = ON"));
    world.db.run("rollback; pragma foreign_keys = on").await;
    let claim = world.db.claim().await;
    world.db.send(json!({"headers": {"a": "b"}})).await;
    world.db.complete(&claim).await;
    assert_eq!(world.db.state_of("EVT-47").await, "done/1");
}

#[tokio::test]
async fn next_inside_the_business_transaction_loses_nothing_and_fail_still_counts() {
    let (world, _sidecar) = reserved("retry = { max_attempts = 2, first = '0s' }").await;
    let misuse =
        format!("begin immediate; insert into postbox_next values ('orders', 1, 't'); {}", world.db.claiming("'t'"));
    for (state, fails) in [("ready/0", false), ("ready/1", true), ("dead/2", true)] {
        let claimed = world.db.run(&format!("{misuse}; update stock set available = 0; rollback")).await.remove(0);
        let (id, attempt) = (claimed.named::<i64>("id"), claimed.named::<i64>("attempt"));
        world.db.run(&format!("insert into postbox_fail select {id}, {attempt}, 'poison' where {fails}")).await;
        assert_eq!(world.db.state_of("EVT-47").await, state);
    }
    assert_eq!(world.db.count("postbox.inbox_attempts").await, 2);
}

#[tokio::test]
async fn an_application_with_the_usual_busy_timeout_writes_while_a_backlog_is_stored() {
    const EACH: usize = 4000;
    let world = World::new().await;
    let section = |name| format!("[inbox.{name}]\nqueue = '{{q}}.{name}'\nprefetch = 500\ndeclare = {{}}\n");
    let sections = ["a", "b", "c", "d"].map(section);
    world.start(&sections.concat()).await.stop().await;
    for name in ["a", "b", "c", "d"] {
        world.amqp.publish("", &format!("{}.{name}", world.queue), numbered(0..EACH)).await;
    }
    // With slow batches of several inboxes, the sidecar always has one waiting.
    let dawdle = "create trigger dawdle after insert on postbox_messages begin select hex(randomblob(30000)); end";
    world.db.run(&format!("pragma busy_timeout = 5000; create table own (stored); {dawdle}")).await;
    let _sidecar = world.launch(&[]).await;
    let write = "insert into own select sum(accepted) from postbox.tallies returning stored";
    until_worked_off("all are stored", async || world.db.value::<usize>(write).await == 4 * EACH).await;
    let turns: usize = world.db.value("select count(distinct stored) from own").await;
    assert!(turns > 4, "the application got in between only {turns} batches");
}

/// SQLite reads with system calls, and caches 8 MB. Each of these lines is larger.
#[tokio::test]
async fn a_keys_long_line_is_not_read_to_find_its_first_message() {
    let world = World::new().await;
    let sidecar = world
        .start(&(inbox(&format!("{ORDERED}\nretry.first = '1h'")) + "[outbox.events]\nrouting_key = '{q}.out'"))
        .await;
    world.amqp.declare(&format!("{}.out", world.queue), &[]).await;
    let (key, numbers) = ("k".repeat(250), world.db.numbers(1..60_000));
    let lane = format!("cast('0:{key}' as blob)");
    world.db.run(&format!(
        "insert into postbox.unfinished (id, inbox_id, state, due_at, turn, lane) select -n, 1, 'waiting', 1e15, -n, {lane} from {numbers} where n = 1;
         insert into postbox.unfinished (id, inbox_id, state, due_at, turn, lane) select -n, 1, 'held', 0, n, {lane} from {numbers} where n > 1"
    )).await;
    let read = || {
        let counters = std::fs::read_to_string(format!("/proc/{}/io", sidecar.pid())).unwrap();
        counters.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() >> 20
    };
    let before = read();
    for n in 1..=30 {
        world.publish([keyed(n, &key)]).await;
        sidecar.until_metric(&["accepted"], n).await;
    }
    assert!(read() - before < 400, "{} MiB for 30 messages", read() - before);

    world.cli(&["pause", "events"]).expect(0, &[]);
    sidecar.until_state("events", "paused").await;
    world.db.fill(0..60_000, &format!("'{key}'"), "null").await;
    world.db.run(&format!("update postbox.outbox set state = iif(id = 1, 'waiting', 'held'), lane = {lane}")).await;
    let before = read();
    world.cli(&["resume", "events"]).expect(0, &[]);
    world.amqp.receive(&format!("{}.out", world.queue), 1000).await;
    assert!(read() - before < 400, "{} MiB for 1000 messages", read() - before);
}

#[tokio::test]
async fn check_finds_a_file_that_it_cannot_write() {
    use std::os::unix::{fs::PermissionsExt, process::CommandExt};
    let world = World::new().await;
    world.configure(&inbox(""));
    std::fs::set_permissions(world.dir.join("app.db"), std::fs::Permissions::from_mode(0o444)).unwrap();
    // Root may write anything, and another user may be unable to reach the binary where it is.
    let mut command = std::process::Command::new(world.dir.join("postbox"));
    std::process::Command::new("cp").arg(binary()).arg(&world.dir).status().unwrap();
    if rustix::process::geteuid().is_root() {
        command.uid(65534);
    }
    Ran::from(command.args(["check", "--config"]).arg(world.config_path())).expect(1, &["able to write the file"]);
}

#[tokio::test]
async fn numbers_may_be_bound_as_text_and_an_early_analyze_is_undone() {
    let (world, sidecar) = reserved("").await;
    world.db.claim().await;
    world.db.run("rollback").await;
    world.db.refuses("insert into postbox_defer values ('1', '1', 'soon')", "from 0 seconds").await;
    world.db.run("insert into postbox_defer values ('1', '1', '3600')").await;
    assert_eq!(world.db.state_of("EVT-47").await, "waiting/0");

    world.db.run("analyze").await;
    sidecar.stop().await;
    let _sidecar = world.replica().await;
    assert_eq!(world.db.column::<String>("select tbl from sqlite_stat1").await, ["stock"]);
}

#[tokio::test]
async fn its_own_commits_are_fully_synchronous() {
    let world = World::new().await;
    world.start_inbox("").await.stop().await;
    let note = "create table seen (level);
                create trigger note after insert on postbox.messages
                begin insert into seen select * from pragma_synchronous; end";
    world.db.run(note).await;
    let _sidecar = world.replica().await;
    world.publish(numbered(0..1)).await;
    world.until_stored(1).await;
    assert_eq!(world.db.column::<i32>("select level from seen").await, [2], "2 is FULL");
}
