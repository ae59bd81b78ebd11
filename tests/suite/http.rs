//! Probes, metrics, waiting, and the guards of the operator's page.

use crate::support::*;
use rustix::process::Signal;

#[tokio::test]
async fn with_both_dependencies_down_it_is_live_and_ready_says_why_and_logs_little() {
    const AWAY: &str = "cannot use the database at 127.0.0.1";
    let mut world = World::new().await;
    let proxies = [world.proxy_database().await, world.proxy_broker().await];
    proxies.iter().for_each(|proxy| proxy.set(Flow::Cut));
    world.configure(&(inbox("") + &outbox("") + "[http]\nstalled_after = '20s'"));
    let sidecar = world.launch(&[]).await;
    sidecar.until_state("database", world.db.engine.pick(AWAY, AWAY, "the database is locked")).await;
    sidecar.until_state("consumer", "cannot connect to the broker at 127.0.0.1").await;

    let began = std::time::Instant::now();
    while began.elapsed().as_secs() < 22 {
        let statuses = [
            sidecar.get("/livez").await.status,
            sidecar.get("/readyz").await.status,
            sidecar.get("/healthz").await.status,
        ];
        assert_eq!(statuses, [200, 200, 503]);
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
    assert_eq!(sidecar.state_of("orders").await, "waiting: waiting for the database");
    assert_eq!(sidecar.metric(&["postbox_connection_up"]).await, Some(0.0));
    assert!(sidecar.events().len() <= 6, "{}", sidecar.log());

    proxies.iter().for_each(|proxy| proxy.set(Flow::Open));
    sidecar.until_healthy().await;
    assert_eq!(sidecar.metric(&["postbox_connection_up"]).await, Some(3.0));
}

#[tokio::test]
async fn it_waits_for_a_database_that_does_not_exist_yet() {
    let mut world = World::new().await;
    world.database_url += "_later";
    world.configure(&inbox(""));
    let sidecar = world.launch(&[]).await;
    sidecar.until_state("database", world.db.engine.pick("does not exist", "Unknown database", "does not exist")).await;
    assert_eq!(sidecar.get("/readyz").await.status, 200);
    match world.db.engine {
        Engine::Sqlite => drop(Db::connect(&world.database_url).await),
        _ => drop(world.db.run(&format!("create database {}_later", world.queue)).await),
    }
    sidecar.until_healthy().await;
}

#[tokio::test]
async fn once_it_is_ready_the_application_can_claim_and_send() {
    let world = World::new().await;
    world.configure(&(inbox("") + &outbox("")));
    let (began, sidecar) = (std::time::Instant::now(), world.launch(&[]).await);
    until("it is ready", async || sidecar.get("/readyz").await.status == 200).await;
    // It holds the application back for no longer than this.
    if began.elapsed().as_secs() >= 5 {
        sidecar.until_healthy().await;
    }
    assert!(world.db.claim_now(1).await.is_empty());
    world.db.send(serde_json::json!({})).await;
    world.db.handle().await;
}

#[tokio::test]
async fn a_stuck_loop_fails_livez_and_a_dead_one_ends_the_process() {
    let world = World::new().await;
    world.configure(&(inbox("") + "[http]\nstalled_after = '4s'"));
    let stuck = world.launch(&[("POSTBOX_FAILPOINT", "after_receive=hang")]).await;
    stuck.until_healthy().await;
    world.publish([message("1", "{}")]).await;
    until("livez fails", async || stuck.get("/livez").await.body.contains("inbox orders has stopped turning")).await;
    assert_eq!(stuck.get("/livez").await.status, 503);
    drop(stuck);

    assert_eq!(world.launch(&[("POSTBOX_FAILPOINT", "after_receive=panic")]).await.exited().await.code(), Some(1));
    assert_eq!(world.amqp.left_in(&world.queue).await, 1);
}

#[tokio::test]
async fn a_scrape_does_not_touch_the_database() {
    let world = World::new().await;
    let sidecar = world.start_inbox("").await;
    world.publish([message("1", "{}")]).await;
    sidecar.until_metric(&["postbox_inbox_pending_messages{inbox=\"orders\"}"], 1).await;
    let [postgres, mysql] = ["begin; lock postbox.inboxes", "lock tables postbox.inboxes write"];
    world.db.run(world.db.engine.pick(postgres, mysql, "drop view postbox.status")).await;
    assert_eq!(sidecar.metric(&["postbox_inbox_pending_messages"]).await, Some(1.0));
    assert!(sidecar.metric(&["postbox_inbox_oldest_due_age_seconds"]).await > Some(0.0));
    assert!(sidecar.metric(&["process_resident_memory_bytes"]).await > Some(0.0));
}

#[tokio::test]
async fn wait_answers_when_there_is_something_to_claim_on_any_replica() {
    let world = World::new().await;
    let _active = world.start_inbox("ordering_key = 'routing_key'").await;
    let standby = world.replica().await;
    let status = async |path: &str| standby.get(path).await.status;
    assert_eq!(status("/inboxes/orders/wait?timeout=0.2").await, 204);
    assert_eq!([status("/inboxes/order/wait").await, status("/inboxes/orders/wait?timeout=soon").await], [404, 400]);

    let (woken, ()) = tokio::join!(status("/inboxes/orders/wait?timeout=1m"), world.publish([message("1", "{}")]));
    assert_eq!([woken, status("/inboxes/orders/wait").await], [200, 200]);
    let _claim = world.db.claim().await;
    until("it knows of the claim", async || status("/inboxes/orders/wait?timeout=0.5").await == 204).await;
}

#[tokio::test]
async fn the_text_log_is_plain_lines() {
    let world = World::new().await;
    world.configure(&(inbox("") + "[log]\nformat = 'text'"));
    let log = world.dir.join("log");
    let mut command = tokio::process::Command::from(world.command());
    let mut process =
        command.arg("run").stderr(std::fs::File::create(&log).unwrap()).kill_on_drop(true).spawn().unwrap();
    let read = || std::fs::read_to_string(&log).unwrap();
    until("it is active", async || read().contains("INFO active kind=\"inbox\" name=\"orders\"")).await;
    rustix::process::kill_process(rustix::process::Pid::from_raw(process.id().unwrap() as i32).unwrap(), Signal::INT)
        .unwrap();
    assert!(process.wait().await.unwrap().success() && read().ends_with("INFO stopped\n"));
}

const PAUSE: &str = r#"{"side": "inbox", "name": "orders", "paused": true}"#;
const JSON: &str = "Content-Type: application/json";

#[tokio::test]
async fn on_loopback_the_page_refuses_other_sites_and_other_host_names() {
    let world = World::new().await;
    let sidecar = world.start_inbox("").await;
    let pause = async |headers: &[&str]| request(&sidecar.admin, "POST /api/pause", headers, PAUSE).await.status;
    assert_eq!(pause(&[JSON, "Origin: http://other.example"]).await, 403);
    assert_eq!(pause(&[JSON, "Origin: null"]).await, 403);
    assert_eq!(pause(&[JSON, "Sec-Fetch-Site: same-site"]).await, 403);
    assert_eq!(pause(&[JSON, "Host: localhost.other.example", "Origin: http://localhost.other.example"]).await, 403);
    assert_eq!(pause(&["Content-Type: text/plain"]).await, 415);
    assert_eq!(request(&sidecar.admin, "GET /api/status", &["Host: other.example:9465"], "").await.status, 403);
    assert_eq!(world.db.count("postbox.operator_actions").await, 0);

    assert_eq!(pause(&[JSON, "Host: localhost:8080", "Origin: http://localhost:8080"]).await, 200);
    assert_eq!(world.db.count("postbox.operator_actions where actor like '%page, from 127.0.0.1'").await, 1);
    let page: Response = request(&sidecar.admin, "GET /", &[], "").await;
    assert!(page.head.contains("frame-ancestors 'none'"));
    assert_eq!(sidecar.get("/api/status").await.status, 404);
}

#[tokio::test]
async fn a_token_guards_the_pages_data_and_can_be_rotated() {
    let world = World::new().await;
    let set_token = |token: &str| std::fs::write(world.dir.join("token"), format!("{token}\n")).unwrap();
    set_token("the-first-long-token");
    let sidecar = world.start_inbox("[admin]\ntoken_file = 'token'").await;
    let status = async |header: &str| request(&sidecar.admin, "GET /api/status", &[header], "").await.status;
    assert_eq!([status("X: y").await, status("Authorization: Bearer the-first").await], [401; 2]);
    assert_eq!(status("Authorization: Bearer the-first-long-token").await, 200);
    set_token("");
    assert_eq!(status("Authorization: Bearer ").await, 401);
    set_token("the-second-long-token");
    assert_eq!(
        [
            status("Authorization: Bearer the-first-long-token").await,
            status("Authorization: Bearer the-second-long-token").await
        ],
        [401, 200]
    );
}
