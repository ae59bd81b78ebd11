//! The commands and the page, on a large inbox.

use crate::{
    broker::install,
    report::quantile,
    support::*,
    workload::{Load, discard, fill_inbox},
};
use std::time::{Duration, Instant};

const KEPT: usize = 5_000_000;
const DEAD: usize = 200_000;

async fn time(what: &str, mut run: impl AsyncFnMut()) {
    let mut milliseconds = Vec::new();
    for _ in 0..3 {
        let began = Instant::now();
        run().await;
        milliseconds.push(began.elapsed().as_secs_f64() * 1000.0);
    }
    println!("  {what:60} {:6.0}", quantile(&mut milliseconds, 0.5));
}

pub async fn commands(load: Load) {
    let world = load.world().await;
    install(&world, &inbox(""));
    for _ in 0..10 {
        fill_inbox(&world.db, KEPT / 10, "done", None).await;
        fill_inbox(&world.db, DEAD / 10, "dead", None).await;
    }
    world.db.run(world.db.engine.pick("checkpoint", "do 0", "pragma wal_checkpoint(truncate)")).await;
    let sidecar = world.replica().await;
    let last = async |rows| {
        world.db.value::<String>(&format!("select message_id from postbox.messages where id = {rows}")).await
    };
    let (done, dead) = (last(KEPT).await, last(KEPT + DEAD).await);

    println!("\nWith {KEPT} kept messages and {DEAD} dead ones, in milliseconds");
    for command in [
        "status",
        "check",
        "show DONE",
        "show DEAD",
        "list dead",
        "list pending",
        "list dead --reason none",
        "retry --state dead --dry-run",
    ] {
        let line = command.replace("DONE", &done).replace("DEAD", &dead);
        time(&format!("postbox {command}"), async || {
            world.cli(&line.split(' ').collect::<Vec<_>>()).expect(0, &[]);
        })
        .await;
    }
    let group = "entries?state=dead&side=inbox&name=orders&group=no%20stock%20for%20order%20%23%23%23%23%23%23%23";
    for (page, path) in [
        ("overview", "status"),
        ("groups", "groups"),
        ("one group", group),
        ("search", &format!("stories?message_id={done}")),
    ] {
        let get = async || assert_eq!(request(&sidecar.admin, &format!("GET /api/{path}"), &[], "").await.status, 200);
        time(&format!("the page's {page}"), get).await;
    }
    time("a scrape", async || assert_eq!(sidecar.get("/metrics").await.status, 200)).await;

    let began = Instant::now();
    let mut retry = world
        .command()
        .args(["retry", "--state", "dead", "--yes"])
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    let mut waits = Vec::new();
    while retry.try_wait().unwrap().is_none() {
        let (id, sent) = (format!("new {}", waits.len()), Instant::now());
        world.publish([message(&id, "{}")]).await;
        while world.db.count(&format!("postbox.messages where message_id = '{id}'")).await == 0 {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        waits.push(sent.elapsed().as_secs_f64() * 1000.0);
    }
    assert!(retry.wait().unwrap().success());
    let (seconds, [median, slowest]) =
        (began.elapsed().as_secs_f64(), [0.5, 1.0].map(|fraction| quantile(&mut waits, fraction)));
    println!(
        "  retrying all the dead took {seconds:.1} s; \
           a new message meanwhile took {median:.0} ms to store, and at most {slowest:.0}"
    );
    drop(sidecar);
    discard(world).await;
}
