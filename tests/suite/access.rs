//! Least-privilege roles, secrets and PgBouncer.

use crate::support::*;
use std::process::{Command, Stdio};
use url::Url;

fn as_user(url: &str, user: &str, password: &str) -> String {
    let mut url = Url::parse(url).unwrap();
    url.set_username(user).and(url.set_password(Some(password))).unwrap();
    url.into()
}

/// Every verb, an operator's commands and both directions, with the application on this connection.
async fn whole_flow(world: &World, sidecar: &Sidecar, application: &Db) {
    application.run("select postbox.send('events', '{}', 'key', n::text) from generate_series(1, 50) n").await;
    application
        .run(
            "select postbox.send_bytes('events', '', 'key', '51');
                     insert into postbox.outbox (outbox, payload, ordering_key, message_id)
                     values ('events', '{}', 'key', '52') returning id",
        )
        .await;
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
    application.run(&format!("select postbox.complete_all(array[{}]); commit", last.id)).await;
    sidecar.until_metric(&["outcome=\"done\""], 52).await;
    assert_eq!(world.json(&["status"])[0]["handled"], 52);
    assert!(!sidecar.events().iter().any(|event| event["level"] != "INFO"), "{}", sidecar.log());
}

const FLOW: &str = "ordering_key = 'header:ordering_key'\nretry.first = '10ms'";

#[tokio::test]
async fn the_whole_flow_works_with_the_least_privileges() {
    let broker = Server::new("rabbitmq").start_with("").await;
    let mut world = World::on(&setting("POSTBOX_TEST_DATABASE_URL"), &broker.url).await;
    let (queue, superuser) = (world.queue.clone(), world.database_url.clone());
    let [owner, runner, application] = ["owner", "sidecar", "application"].map(|role| format!("{queue}-{role}"));
    for role in [&owner, &runner, &application] {
        world.db.run(&format!("create role \"{role}\" login password 'secret'")).await;
    }
    world.db.run(&format!("create schema postbox authorization \"{owner}\"")).await;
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
    act_as(&runner)
        .0
        .expect(1, &["is not installed", "give the user the read permission", "give the user the write permission"]);
    act_as(&owner).1.expect(0, &["Installed"]);
    act_as(&application).0.expect(1, &["--grant-sidecar"]);
    broker.run("ctl", &["set_permissions", "sidecar", "^$", &format!("^{queue}$"), &format!("^{queue}$")]).await;
    act_as(&runner).0.expect(0, &["hidden without the configure permission"]);

    let application = Db::connect(&as_user(&superuser, &application, "secret")).await;
    whole_flow(&world, &world.replica().await, &application).await;
    for forbidden in [
        "table postbox.messages",
        "delete from postbox.outbox",
        "select postbox.prune('{}')",
        "table postbox.inbox_messages",
    ] {
        application.refuses(forbidden, "permission denied").await;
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
    world.db.run("select postbox.send('events', '{}')").await;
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
        world.db.run(&format!("alter role {role} password $p${password}$p$")).await;
        std::fs::write(world.dir.join("password"), format!("{password}\r\n")).unwrap();
    };
    world.db.run(&format!("create role {role} login; grant create on database {role} to {role}")).await;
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
    world.db.run(&format!("select pg_terminate_backend(pid) from pg_stat_activity where usename = '{role}'")).await;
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
    world.database_url = as_user(&database, "postgres", "hunter2") + "?unknown=hunter2";
    world.amqp_url = as_user(&broker, "postbox", "hunter2");
    world.configure(&(inbox("") + &outbox("") + "[log]\nlevel = 'debug'"));
    let sidecar = world.launch(&[]).await;
    sidecar.until_state("database", "password authentication failed").await;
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
#[ignore = "second tier: it installs Debian's PgBouncer"]
async fn the_whole_flow_works_through_pgbouncer_in_transaction_mode() {
    Ran::from(Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/install")).args(["debian", "pgbouncer"]))
        .expect(0, &[]);
    let mut world = World::new().await;
    let mut url = Url::parse(&world.database_url).unwrap();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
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
