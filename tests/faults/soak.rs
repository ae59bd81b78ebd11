//! Steady traffic without faults, to see that nothing grows.

use crate::{
    Plan, broker::Broker, checker, database::Database, producer::Producer, service::Service, support::setting,
};
use std::time::Duration;

const RATE: usize = 200;
const SAMPLES: usize = 12;
const COLUMNS: [&str; 3] = ["memory, KiB", "file descriptors", "postbox's tables, KiB"];

/// Of service A, which has both an inbox and an outbox.
async fn sample(database: &Database, service: &Service) -> [usize; 3] {
    let process = format!("/proc/{}", service.processes.pid(0).as_raw_nonzero());
    let status = std::fs::read_to_string(format!("{process}/status")).unwrap();
    let memory = status.lines().find_map(|line| line.strip_circumfix("VmRSS:", " kB")?.trim().parse().ok());
    let tables = database.engine.pick(
        "select sum(pg_total_relation_size(oid)) from pg_class
         where relnamespace = 'postbox'::regnamespace and relkind = 'r'",
        "select sum(file_size) from information_schema.innodb_TABLESPACES \
         where name like concat(database(), '/postbox%')",
        "select sum(pgsize) from dbstat where name like 'postbox%'",
    );
    let is_mariadb = setting("POSTBOX_DATABASE") == "mariadb";
    let tables = tables.replace("TABLESPACES", if is_mariadb { "sys_tablespaces" } else { "tablespaces" });
    let db = crate::support::Db::connect(&database.owner_url(service)).await;
    [
        memory.unwrap(),
        std::fs::read_dir(format!("{process}/fd")).unwrap().count(),
        db.value::<usize>(&tables).await / 1024,
    ]
}

pub async fn run(minutes: usize) {
    let (database, broker) = tokio::join!(Database::start(false), Broker::start(false));
    let services = Service::pair(1, &database, &broker, 1, "keep_payloads = '30s'\nkeep_ids = '2m'").await;
    let plan = Plan { seed: 1, messages: 0, faults: 0, rate: RATE, long: true };
    let (producer, mut samples) = (Producer::new(&broker, &services[0].queue, plan), Vec::new());
    println!("minute, transfers, {}", COLUMNS.join("; "));
    tokio::join!(producer.run(), async {
        for count in 1..=SAMPLES {
            tokio::time::sleep(Duration::from_secs((minutes * 60 / SAMPLES) as u64)).await;
            samples.push(sample(&database, &services[0]).await);
            println!("{:6} {:9} {:?}", minutes * count / SAMPLES, producer.confirmed(), samples[count - 1]);
        }
        producer.finish();
    });
    checker::until_drained(&database, &services, producer.confirmed(), Duration::from_secs(30)).await;
    checker::check(&database, &services, plan.seed, producer.confirmed()).await;
    // Steady growth would make the second half's peak twice the first's.
    for (column, name) in COLUMNS.iter().enumerate() {
        let peak = |half: &[[usize; 3]]| half.iter().map(|sample| sample[column]).max().unwrap();
        let (early, late) = (peak(&samples[..SAMPLES / 2]), peak(&samples[SAMPLES / 2..]));
        assert!(late * 100 <= early * 125, "{name} has grown from {early} to {late}");
    }
    println!("soak on {}: ok", setting("POSTBOX_DATABASE"));
}
