//! Least-privilege roles and secrets.

use crate::support::*;
use serde_json::json;
use url::Url;

fn as_user(url: &str, user: &str, password: &str) -> String {
    let mut url = Url::parse(url).unwrap();
    url.set_username(user).and(url.set_password(Some(password))).unwrap();
    url.into()
}

/// Every verb, an operator's commands and both directions, with the application on this connection.
pub async fn whole_flow(world: &World, sidecar: &Sidecar, application: &Db) {
    for n in 1..=50 {
        application.send(json!({"ordering_key": "key", "message_id": n.to_string()})).await;
    }
    application.send(json!({"bytes": [], "ordering_key": "key", "message_id": "51"})).await;
    let plain =
        "insert into postbox.outbox (outbox, payload, ordering_key, message_id) values ('events', '{}', 'key', '52')";
    application.run(&format!("{plain}{}", application.engine.pick(" returning id", "", ""))).await;
    assert_eq!(sidecar.get("/inboxes/orders/wait?timeout=60").await.status, 200);
    for (verb, argument) in [("fail", "'once'"), ("defer", "0"), ("reject", "'twice'")] {
        let claim = application.claim().await;
        application.run("rollback").await;
        assert!(application.report(verb, &claim, argument).await);
    }
    world.cli(&["show", "1"]).expect(0, &["dead", "twice"]);
    world.cli(&["retry", "1"]).expect(0, &[]);
    for n in 1..52 {
        assert_eq!(application.handle().await.message_id, n.to_string());
    }
    let last = application.claim().await;
    application.run(&format!("{}; {}; commit", application.completing(&[]), application.completing(&[last.id]))).await;
    sidecar.until_metric(&["outcome=\"done\""], 52).await;
    assert_eq!(world.json(&["status"])[0]["handled"], 52);
    assert!(!sidecar.events().iter().any(|event| event["level"] != "INFO"), "{}", sidecar.log());
}

pub const FLOW: &str = "ordering_key = 'header:ordering_key'\nretry.first = '10ms'";

#[tokio::test]
async fn the_whole_flow_works_with_the_least_privileges() {
    let broker = Server::new("rabbitmq").start_with("").await;
    let mut world = World::on(&setting("POSTBOX_TEST_DATABASE_URL"), &broker.url).await;
    let (queue, superuser) = (world.queue.clone(), world.database_url.clone());
    let [owner, runner, application] = ["owner", "sidecar", "application"].map(|role| format!("{queue}-{role}"));
    for role in [&owner, &runner, &application] {
        let postgres = format!("create role \"{role}\" login password 'secret'");
        world
            .db
            .run(&world.db.engine.pick(postgres, format!("create user `{role}` identified by 'secret'"), String::new()))
            .await;
    }
    // No right on the server as a whole, such as SUPER.
    let mysql = format!(
        "grant select, insert, update, delete, create, drop, references, create view, create routine, alter \
         routine, execute
         on {queue}.* to `{owner}` with grant option;
         create table own (n int); grant select on own to `{runner}`, `{application}`"
    );
    world
        .db
        .run(&world.db.engine.pick(format!("create schema postbox authorization \"{owner}\""), mysql, String::new()))
        .await;
    let (engine, denied) = (world.db.engine, world.db.engine.pick("permission denied", "command denied", ""));
    world.amqp.declare(&queue, &[("x-queue-type", "quorum")]).await;
    world.amqp.bind(&queue, "#", &queue).await;
    broker.run("ctl", &["add_user", "sidecar", "secret"]).await;
    broker.run("ctl", &["set_permissions", "sidecar", "^$", "^$", "^$"]).await;
    world.amqp_url = as_user(&world.amqp_url, "sidecar", "secret");
    let sections = format!("[inbox.orders]\nqueue = '{{q}}'\n{FLOW}\n[outbox.events]\nexchange = '{{q}}'");
    let mut act_as = |role: &str| {
        world.database_url = as_user(&superuser, role, "secret");
        world.configure(&sections);
        (world.cli(&["check"]), world.cli(&["migrate", "--grant", &application, "--grant-sidecar", &runner]))
    };
    act_as(&runner).0.expect(
        1,
        &[
            engine.pick("is not installed", denied, ""),
            "give the user the read permission",
            "give the user the write permission",
        ],
    );
    act_as(&owner).1.expect(0, &["Installed"]);
    act_as(&application).0.expect(1, &["--grant-sidecar"]);
    broker.run("ctl", &["set_permissions", "sidecar", "^$", &format!("^{queue}$"), &format!("^{queue}$")]).await;
    act_as(&runner).0.expect(0, &["hidden without the configure permission"]);

    let application = Db::connect(&as_user(&superuser, &application, "secret")).await;
    whole_flow(&world, &world.replica().await, &application).await;
    for forbidden in [
        "select * from postbox.messages",
        "delete from postbox.outbox",
        engine.pick("select postbox.prune('{}')", "call postbox_pass_keys(1, '[]', 1)", ""),
        "select * from postbox.inbox_messages",
    ] {
        application.refuses(forbidden, denied).await;
    }
}

#[tokio::test]
async fn a_queue_without_permission_does_not_stop_the_others_nor_cost_attempts() {
    let broker = Server::new("rabbitmq").start_with("").await;
    let mut world = World::on(&setting("POSTBOX_TEST_DATABASE_URL"), &broker.url).await;
    world.amqp.declare("secret", &[]).await;
    broker.run("ctl", &["add_user", "sidecar", "secret"]).await;
    broker.run("ctl", &["set_permissions", "sidecar", "^t", "^$", "^t"]).await;
    world.amqp_url = as_user(&world.amqp_url, "sidecar", "secret");
    world.configure(&(inbox("") + &outbox("retry.max_attempts = 1") + "[inbox.secret]"));
    let sidecar = world.launch(&[]).await;
    sidecar.until_state("secret", "ACCESS_REFUSED").await;
    sidecar.until_state("orders", "active").await;
    world.db.send(json!({})).await;
    sidecar.until_state("events", "ACCESS_REFUSED").await;
    world.publish([message("1", "{}")]).await;
    world.until_stored(1).await;

    broker.run("ctl", &["set_permissions", "sidecar", "^t", "amq.default", "^t"]).await;
    world.until_stored(2).await;
}

#[tokio::test]
async fn a_rotated_password_is_read_at_the_next_connection_and_any_password_works() {
    let world = World::new().await;
    let role = &world.queue;
    let rotate = async |password: &str| {
        let alter = world.db.engine.pick("password", "identified by", "");
        world.db.run(&format!("alter user {role} {alter} {}", world.db.quote(password))).await;
        std::fs::write(world.dir.join("password"), format!("{password}\r\n")).unwrap();
    };
    let rights = world.db.engine.pick(format!("create on database {role}"), format!("all on {role}.*"), String::new());
    world.db.run(&format!("create user {role}; grant {rights} to {role}")).await;
    rotate("first").await;
    std::fs::write(world.dir.join("broker"), format!("{}\n", world.amqp_url)).unwrap();
    let url = as_user(&world.database_url, role, "PASSWORD");
    let sidecar = world
        .start(&format!(
            "[database]\nurl = '{url}'\npassword_file = 'password'\n[broker]\nurl_file = 'broker'\n{}",
            inbox("")
        ))
        .await;

    let awkward = r#"p@ss/w:rd?#%41 ${X} "'\"#;
    rotate(awkward).await;
    world.db.end_other_sessions(|| true).await;
    world.publish([message("1", "{}")]).await;
    world.until_stored(1).await;
    assert!(!sidecar.log().contains("p@ss"));

    world.configure(&format!("[database]\nurl = '{}'\n{}", url.replace("PASSWORD", "${PASSWORD}"), inbox("")));
    Ran::from(world.command().arg("status").env("PASSWORD", awkward)).expect(0, &["orders"]);
}

#[tokio::test]
async fn no_password_shows_in_any_log_error_or_endpoint() {
    let mut world = World::new().await;
    let (database, broker) = (world.database_url.clone(), world.amqp_url.clone());
    world.database_url = as_user(&database, "someone", "hunter2") + "?unknown=hunter2";
    world.amqp_url = as_user(&broker, "postbox", "hunter2");
    world.configure(&(inbox("") + &outbox("") + "[log]\nlevel = 'debug'"));
    let sidecar = world.launch(&[]).await;
    sidecar.until_state("database", world.db.engine.pick("password authentication failed", "Access denied", "")).await;
    sidecar.until_state("consumer", "ACCESS_REFUSED").await;
    let mut seen = vec![sidecar.get("/healthz").await.body, sidecar.get("/metrics").await.body, sidecar.log()];
    seen.push(request(&sidecar.admin, "GET /api/status", &[], "").await.body);
    seen.extend(
        ["check", "status", "migrate"].map(|command| world.cli(&[command])).map(|ran| ran.stdout + &ran.stderr),
    );

    for line in [
        "url = 'postgres://user:hunter2/hunter2@127.0.0.1/db'",
        "url = 'postgres://127.0.0.1:1/hunter2@127.0.0.1/db'",
        "url = 'postgres://127.0.0.1:1?hunter2@127.0.0.1/db'",
        "url = 'host=127.0.0.1 password=hunter2'",
        "url = 'postgres://user:${hunter2!}@127.0.0.1/db'",
        "url = postgres://user:hunter2@127.0.0.1/db",
        "url = \"postgres://user:hunter2\\q@127.0.0.1/db\"",
        "url_file = 'postgres://user:hunter2@127.0.0.1/db'",
    ] {
        world.configure(&format!("[database]\n{line}\n{}", inbox("")));
        seen.push(world.cli(&["check"]).expect(2, &["postbox.toml:2: "]).stderr.clone());
    }
    seen.iter().for_each(|text| assert!(!text.contains("hunter2"), "{text}"));
}

#[tokio::test]
async fn a_secret_file_that_was_saved_badly_gets_a_message_that_says_how() {
    let world = World::new().await;
    world
        .configure(&format!("[database]\npassword_file = 'secret'\n[broker]\npassword_file = 'secret'\n{}", inbox("")));
    for (saved, code, phrase) in [
        ("hunter2 \r\n", 1, "the password starts or ends with a space"),
        ("\"hunter2\"\n", 1, "the password is in quotes"),
        ("\n", 1, "the password is empty"),
        ("h\0u\0", 2, "secret is not UTF-8"),
    ] {
        std::fs::write(world.dir.join("secret"), saved).unwrap();
        let ran = world.cli(&["check"]);
        let said = ran.expect(code, &[]).stdout.clone() + &ran.stderr;
        assert!(said.matches(phrase).count() == 2 && !said.contains("hunter2"), "{said}");
    }
}
