//! Conditions under which a queue in a database usually collapses, each against an undisturbed system.

use crate::{
    baselines,
    broker::{KEYED, install, rate_of, until_counted},
    report::{compare, quantile},
    sql::{claims, shop},
    support::*,
    workload::{Load, discard, fill_inbox},
};
use std::time::{Duration, Instant};

const UNDISTURBED: &str = "postbox, undisturbed";
const PENDING: &str = "postbox, 2 million pending, stale statistics";
const HELD: &str = "postbox, 200,000 behind a dead message";
const LATER: &str = "postbox, 1 million due later";
/// Tells the cost of waiting messages from that of their ids.
const DONE: &str = "postbox, 1 million done";

pub async fn backlogs() {
    let conditions = [UNDISTURBED, PENDING, HELD, LATER];
    compare("Claim 1 with 1,000 keys, messages", &conditions, async |condition| {
        let world = strained_inbox(condition).await;
        fill_inbox(&world.db, if condition == PENDING { 2_000_000 } else { 20_000 }, "ready", Some(1000)).await;
        analyze_if_undisturbed(&world, condition).await;
        world.db.run("checkpoint").await;
        let sidecar = world.replica().await;
        let rate = claims(&world, 1, 10_000);
        drop(sidecar);
        discard(world).await;
        rate
    })
    .await;
    compare("Broker to inbox with 1,000 keys, messages", &[UNDISTURBED, HELD, LATER, DONE], async |condition| {
        let (world, load) = (strained_inbox(condition).await, Load::USUAL);
        baselines::publish_only(&world, load).await;
        let rate = rate_once_running(&world, "orders", "accepted", load).await;
        discard(world).await;
        rate
    })
    .await;
    compare("Outbox to broker with 1,000 keys, messages", &conditions, strained_relay).await;
}

/// Timed from the first message on. A sidecar counts the backlog twice as it starts, and then for a fiftieth of the
/// time, so it is paused until those two counts are over.
async fn rate_once_running(world: &World, name: &str, counter: &str, load: Load) -> f64 {
    world.cli(&["pause", name]).expect(0, &[]);
    let sidecar = world.replica().await;
    until("it has counted", async || sidecar.metric(&["_pending_messages"]).await.is_some()).await;
    tokio::join!(world.db.run("checkpoint"), tokio::time::sleep(Duration::from_secs(7)));
    world.cli(&["resume", name]).expect(0, &[]);
    until_counted(&sidecar, counter, 1.0).await;
    let (first, all) = (sidecar.metric(&[counter]).await.unwrap(), load.count as f64);
    (all - first) / until_counted(&sidecar, counter, all).await
}

/// The planner last saw the tables when they were empty.
async fn without_statistics(sections: &str) -> World {
    let world = shop(sections).await;
    for table in ["messages", "unfinished", "outbox"] {
        world
            .db
            .run(&format!("analyze postbox.{table}; alter table postbox.{table} set (autovacuum_enabled = off)"))
            .await;
    }
    world
}

async fn analyze_if_undisturbed(world: &World, condition: &str) {
    if condition == UNDISTURBED {
        world.db.run("analyze").await;
    }
}

async fn strained_inbox(condition: &str) -> World {
    let world = without_statistics(&inbox(&format!("{KEYED}\nmax_pending = 10_000_000"))).await;
    match condition {
        HELD => fill_inbox(&world.db, 200_001, "dead", Some(1)).await,
        LATER => fill_inbox(&world.db, 1_000_000, "waiting", None).await,
        DONE => fill_inbox(&world.db, 1_000_000, "done", None).await,
        _ => {}
    }
    world
}

async fn strained_relay(condition: &str) -> f64 {
    let (world, load) = (without_statistics(&outbox("")).await, Load { count: 250_000, ..Load::USUAL });
    let add = async |count: usize, key: &str, deliver_at: &str| {
        let into = "postbox.outbox (outbox, payload, ordering_key, deliver_at)";
        let rows = format!("select 'events', '{{}}', {key}, {deliver_at} from generate_series(1, {count})");
        world.db.run(&format!("insert into {into} {rows}")).await;
    };
    if condition == LATER {
        add(1_000_000, "null", "now() + '1 day'").await;
    } else if condition == HELD {
        add(200_001, "'stuck'", "null").await;
        world.db.run(r#"update postbox.outbox set headers = '{"CC": 1}' where id = 1"#).await;
        let sidecar = world.replica().await;
        world.db.until("not exists (select from postbox.outbox where state = 'ready')").await;
        sidecar.stop().await;
    }
    let count = if condition == PENDING { 2_000_000 } else { load.count };
    Load { count, ..load }.fill_outbox(&world.db, "n % 1000", "null").await;
    analyze_if_undisturbed(&world, condition).await;
    let rate = rate_once_running(&world, "events", "published", load).await;
    discard(world).await;
    rate
}

/// Every round's ids are new, and land all over an index that is far larger than the server's cache.
/// Each run finds its index in the system's cache, whichever run came before it.
pub async fn kept() {
    let (full, mut seed) = (Load::USUAL.world().await, 1);
    install(&full, &inbox(""));
    // The index is built afterwards, which is many times faster, and left as full as random inserts leave one.
    let fill = "alter table postbox.messages drop constraint messages_identity;
        insert into postbox.messages (id, received_at, inbox_id, edition, fingerprint_rule, form, message_id, tenant,
                                      source, revision, fingerprint)
        select n, now(), 1, 0, 0, 0, md5(n::text), '', '', '', sha256('') from generate_series(1, 10000000) n;
        select setval('postbox.turns', 10000000);
        insert into postbox.finished (inbox_id, stripped, since, ids, times)
        select 1, true, now() - interval '2 days' + g * interval '1 second',
               array(select generate_series(g * 500 + 1, g * 500 + 500)), array_fill(now(), array[500])
        from generate_series(0, 19999) g;
        update postbox.tallies set accepted = 10000000, done = 10000000;
        set maintenance_work_mem = '1GB';
        alter table postbox.messages add constraint messages_identity
          unique (message_id, inbox_id, tenant, source, revision, edition) with (fillfactor = 70);
        create table bare as select message_id as id, payload from postbox.messages;
        alter table bare add primary key (id) with (fillfactor = 70)";
    full.db.run(fill).await;
    full.db.run("vacuum postbox.messages, bare").await;
    full.db.run("create extension pg_prewarm").await;
    let names =
        ["bare batched insert, 10 million kept", UNDISTURBED, "postbox, 10 million kept", "postbox, pruning them"];
    compare("Broker to inbox, messages", &names, async |name| {
        seed += 1;
        let (load, empty) = (Load { seed, ..Load::USUAL }, Load::USUAL.world().await);
        let world = if name == UNDISTURBED { &empty } else { &full };
        install(world, &inbox(if name.contains("pruning") { "keep_ids = '1d'" } else { "" }));
        baselines::publish_only(world, load).await;
        let index = if name.starts_with("bare") { "bare_pkey" } else { "postbox.messages_identity" };
        full.db.run(&format!("select pg_prewarm('{index}', 'read')")).await;
        world.db.run("checkpoint").await;
        let rate = match name.starts_with("bare") {
            true => baselines::batched(world, load, true).await,
            false => rate_of(world, "accepted", load).await.0,
        };
        discard(empty).await;
        rate
    })
    .await;
    discard(full).await;
}

/// Works without a pause, first undisturbed, and then while another session holds a snapshot.
pub async fn snapshot() {
    let mut shops = Vec::new();
    for sections in [inbox(""), inbox(KEYED), outbox(""), outbox(""), outbox("")] {
        let world = shop(&sections).await;
        shops.push((world.replica().await, world.connect().await, world));
    }
    let names =
        ["store", "claim 1", "claim 100", "keys: store", "claim 1", "claim 100", "relay", "deliver_at", "one key"];
    println!(
        "\nUnder a held snapshot, messages a second\n{:13}{}",
        "",
        names.map(|name| format!("{name:>14}")).concat()
    );
    let (mut undisturbed, mut load) = (None, Load { count: 40_000, ..Load::USUAL });
    for minute in 0..=5 {
        let (began, mut cycles) = (Instant::now(), Vec::new());
        while began.elapsed() < Duration::from_secs(if minute == 0 { 20 } else { 55 }) {
            load.seed += 1;
            let mut rates = Vec::new();
            for (sidecar, _, world) in &shops[..2] {
                rates.extend(store_and_claim(world, sidecar, load).await);
            }
            let kinds = [(load.count, "n % 1000", "null"), (load.count, "null", "now()"), (1500, "'hot'", "null")];
            for ((sidecar, _, world), (count, key, deliver_at)) in shops[2..].iter().zip(kinds) {
                let published = sidecar.metric(&["published"]).await.unwrap() + count as f64;
                Load { count, ..load }.fill_outbox(&world.db, key, deliver_at).await;
                rates.push(count as f64 / until_counted(sidecar, "published", published).await);
                world.amqp.channel.queue_purge(world.queue.as_str().into(), Default::default()).await.unwrap();
            }
            cycles.push(rates);
        }
        let median = |column| quantile(&mut cycles.iter().map(|rates| rates[column]).collect::<Vec<f64>>(), 0.5);
        let rates: Vec<_> = (0..names.len()).map(median).collect();
        let cells = rates.iter().zip(undisturbed.get_or_insert(rates.clone()));
        let cells: String = cells.map(|(rate, usual)| format!("{rate:7.0} ({:.2})", rate / *usual)).collect();
        println!("  {:11}{cells}", if minute == 0 { "undisturbed".into() } else { format!("minute {minute}") });
        for (_, holder, _) in shops.iter().filter(|_| minute == 0) {
            holder.run("begin isolation level repeatable read; select count(*) from stock").await;
        }
    }
    for (sidecar, holder, world) in shops {
        drop((sidecar, holder));
        discard(world).await;
    }
}

/// The rates of publishing and storing at once, and then of claiming 1 and 100.
async fn store_and_claim(world: &World, sidecar: &Sidecar, load: Load) -> [f64; 3] {
    let accepted = sidecar.metric(&["accepted"]).await.unwrap() + load.count as f64;
    let (_, seconds) = tokio::join!(baselines::publish_only(world, load), until_counted(sidecar, "accepted", accepted));
    let rates = [load.count as f64 / seconds, claims(world, 1, 2000), claims(world, 100, load.count * 4 / 5)];
    while !world.db.run("select postbox.complete(id) from postbox.claim('orders', 100)").await.is_empty() {}
    rates
}

/// Through proxies, with and without a delay of 2 ms each way, which their timers round up.
pub async fn distance(load: Load) {
    for (title, counter) in [("Broker to inbox", "accepted"), ("Outbox to broker", "published")] {
        let (names, mut round_trip) = (["postbox, near", "postbox, far"], None);
        compare(&format!("{title}, messages"), &names, async |name| {
            let mut world = load.world().await;
            let sections = if counter == "accepted" { inbox("") } else { outbox("") };
            install(&world, &sections);
            match counter {
                "accepted" => drop(baselines::publish_only(&world, load).await),
                _ => load.fill_outbox(&world.db, "null", "null").await,
            }
            let proxies = [world.proxy_database().await, world.proxy_broker().await];
            world.configure(&sections);
            if name == names[1] {
                proxies.iter().for_each(|proxy| proxy.set(Flow::Delayed(Duration::from_millis(2))));
                let (db, began) = (Db::connect(&world.database_url).await, Instant::now());
                db.run("select 1").await;
                let connected = began.elapsed();
                db.run("select 1").await;
                round_trip = Some(began.elapsed() - connected);
            }
            let rate = rate_of(&world, counter, load).await.0;
            discard(world).await;
            rate
        })
        .await;
        round_trip.inspect(|time| println!("  far is a round trip of {time:.1?}"));
    }
}
