//! The database, the broker or the network goes away.

use crate::support::*;
use rustix::process::Signal;

#[tokio::test]
async fn a_long_database_outage_with_many_restarts_uses_up_no_deliveries() {
    let mut world = World::new().await;
    let proxy = world.proxy_database().await;
    // Two more hand-backs than the one that an outage may cost would drop them.
    world.amqp.declare(&world.queue, &[("x-queue-type", "quorum"), ("x-delivery-limit", "2")]).await;
    let sidecar = world.start_inbox("").await;
    proxy.set(Flow::Cut);
    world.publish((0..100).map(|n| message(n, "{}"))).await;
    sidecar.until_state("orders", "cannot store messages").await;
    sidecar.stop().await;
    for _ in 0..30 {
        let sidecar = world.launch(&[]).await;
        sidecar.until_state("consumer", "active").await;
        sidecar.signal(Signal::KILL);
    }
    proxy.set(Flow::Open);
    let _sidecar = world.replica().await;
    world.until_stored(100).await;
}

#[tokio::test]
async fn work_resumes_after_a_silent_black_hole_on_both_paths() {
    let mut world = World::new().await;
    let proxies = [world.proxy_database().await, world.proxy_broker().await];
    proxies.iter().for_each(|proxy| proxy.set(Flow::Delayed(std::time::Duration::from_millis(2))));
    let sidecar =
        world.start(&(inbox("ordering_key = 'header:ordering_key'") + &outbox("retry.max_attempts = 1"))).await;
    world.db.fill(0..4000, "n % 20", "null").await;
    world.db.until("exists (select from postbox.messages)").await;
    proxies.iter().for_each(|proxy| proxy.set(Flow::BlackHole));
    sidecar.until_state("database", "failing").await;
    assert!(world.db.count("postbox.messages").await < 4000);
    proxies.iter().for_each(|proxy| proxy.set(Flow::Open));

    world.until_stored(4000).await;
    let overtaken =
        "(select cast(message_id as decimal) < lag(cast(message_id as decimal)) over (partition by ordering_key \
         order by id) as wrong
                      from postbox.inbox_messages) m where wrong";
    assert_eq!(world.db.count(overtaken).await, 0);
}

#[tokio::test]
async fn a_broker_crash_is_survived_in_both_directions() {
    let broker = Server::new("rabbitmq").start_with("").await;
    let mut world = World::on(&setting("POSTBOX_TEST_DATABASE_URL"), &broker.url).await;
    let proxy = world.proxy_broker().await;
    let sidecar = world.start(&(inbox("") + &outbox("retry.max_attempts = 5"))).await;
    // A quorum queue that is only a moment old does not always come back from a crash.
    broker.run("stop", &[]).await;
    broker.run("start", &[]).await;
    sidecar.until_healthy().await;
    proxy.set(Flow::SLOW);
    world.db.fill(0..3000, "n % 2", "null").await;
    world.db.until("exists (select from postbox.messages)").await;
    broker.run("kill", &[]).await;
    assert!(world.db.count("postbox.outbox").await > 0);
    proxy.set(Flow::Open);
    broker.run("start", &[]).await;
    world.until_stored(3000).await;
}

#[tokio::test]
async fn memory_is_bounded_by_bytes_while_a_dependency_is_down() {
    pass_large_bodies_through_outages(300).await;
}

#[tokio::test]
#[ignore = "second tier: it writes several gigabytes"]
async fn memory_is_bounded_by_bytes_with_two_gigabytes_waiting() {
    pass_large_bodies_through_outages(2000).await;
}

async fn pass_large_bodies_through_outages(count: usize) {
    let mut world = World::new().await;
    let proxies = [world.proxy_database().await, world.proxy_broker().await];
    world.amqp.declare(&world.queue, &[]).await;
    let sidecar = world.start(&(inbox("") + &outbox(""))).await;
    world.publish((0..100).map(|n| message(format!("small {n}"), "{}"))).await;
    sidecar.until_metric(&["accepted"], 100).await;
    proxies[0].set(Flow::Cut);
    for first in (0..count).step_by(100) {
        world.publish((first..first + 100).map(|n| message(n, vec![b'x'; 1 << 20]))).await;
    }
    sidecar.until_state("orders", "cannot store messages").await;
    proxies[0].set(Flow::Open);
    let until_stored = async |first: usize| {
        for wanted in (first + 100..=first + count).step_by(100) {
            until("more are stored", async || sidecar.metric(&["accepted"]).await >= Some(wanted as f64)).await;
        }
    };
    until_stored(100).await;

    proxies[1].set(Flow::Cut);
    let large = format!("{}, 'text/plain'", world.db.filler(1 << 20));
    for first in (count..2 * count).step_by(100) {
        world.db.fill_with(first..first + 100, "payload, content_type", &large).await;
    }
    proxies[1].set(Flow::Open);
    until_stored(100 + count).await;
    assert!(sidecar.memory_mib("VmHWM") < 200.0, "{} MiB", sidecar.memory_mib("VmHWM"));
}

#[tokio::test]
async fn a_queue_that_does_not_answer_leaves_the_other_inboxes_alone() {
    let broker = Server::new("rabbitmq").start_with("").await;
    let world = World::on(&setting("POSTBOX_TEST_DATABASE_URL"), &broker.url).await;
    world.amqp.declare("stuck", &[]).await;
    let process = r#"amqqueue:get_pid(element(2, rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"stuck">>))))"#;
    broker.run("ctl", &["eval", &format!("sys:suspend({process}).")]).await;
    world.configure(&(inbox("") + "[inbox.stuck]"));
    let sidecar = world.launch(&[]).await;
    sidecar.until_state("stuck", "no answer").await;
    world.publish([message("1", "{}")]).await;
    world.until_stored(1).await;

    broker.run("ctl", &["eval", &format!("sys:resume({process}).")]).await;
    world.amqp.publish("", "stuck", [message("2", "{}")]).await;
    world.until_stored(2).await;
    assert!(!sidecar.log().contains("lost the connection"));
}

#[tokio::test]
async fn an_outage_that_outlasts_the_ack_timeout_loses_nothing_under_the_default_delivery_limit() {
    let broker = Server::new("rabbitmq");
    std::fs::write(broker.dir.join("advanced.config"), "[{rabbit, [{channel_tick_interval, 100}]}].").unwrap();
    let broker = broker.start_with("consumer_timeout = 500").await;
    let mut world = World::on(&setting("POSTBOX_TEST_DATABASE_URL"), &broker.url).await;
    let proxy = world.proxy_database().await;
    world.amqp.declare(&world.queue, &[("x-queue-type", "quorum")]).await;
    let sidecar = world.start_inbox("").await;
    proxy.set(Flow::Cut);
    world.publish((0..100).map(|n| message(n, "{}"))).await;
    let timeouts = || std::fs::read_to_string(broker.dir.join("server.log")).unwrap().matches("has timed out").count();
    until("the broker takes them back", async || timeouts() > 0).await;
    // Long enough for 30 more timeouts, and then as many restarts.
    tokio::time::sleep(std::time::Duration::from_secs(18)).await;
    drop(sidecar);
    for _ in 0..30 {
        world.launch(&[]).await.until_state("consumer", "active").await;
    }
    assert_eq!(timeouts(), 1);
    proxy.set(Flow::Open);
    let _sidecar = world.launch(&[]).await;
    world.until_stored(100).await;
}
