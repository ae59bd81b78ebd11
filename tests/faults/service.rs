//! One service: its database, its queue, its processes, and the proxies that its sidecars go through.

use crate::{
    broker::Broker,
    database::Database,
    processes::Processes,
    support::{Proxy, World, inbox},
    transfer::{ACCOUNTS, OPENING_BALANCE},
};
use futures_util::future::join_all;

pub struct Service {
    pub queue: String,
    pub processes: Processes,
    pub setup: Setup,
}

pub struct Setup {
    world: World,
    sections: String,
    /// Straight to each of the database's nodes.
    pub urls: Vec<String>,
    pub database_paths: Vec<Proxy>,
    pub broker_paths: Vec<Proxy>,
}

impl Setup {
    /// A new `prefetch` and `retry` stand for any change that a rollout brings.
    pub fn configure(&self, prefetch: usize) {
        let urls = |paths: &[Proxy]| format!("{:?}", paths.iter().map(|path| &path.url).collect::<Vec<_>>());
        let tuning = format!("prefetch = {prefetch}\nretry = {{ first = '10ms', max = '{}ms' }}", 200 + prefetch);
        let (database, broker) = (urls(&self.database_paths), urls(&self.broker_paths));
        let sections = self.sections.replace("TUNING", &tuning);
        self.world.configure(&format!("[database]\nurl = {database}\n[broker]\nurl = {broker}\n{sections}"));
    }
}

impl Service {
    /// A reads a quorum queue that someone else has declared, with the broker's defaults, and sends to B's.
    pub async fn pair(replicas: usize, database: &Database, broker: &Broker, seed: u64, settings: &str) -> [Self; 2] {
        let orders = inbox(&format!("ordering_key = 'json:/from'\nclaim_timeout = '5s'\nTUNING\n{settings}"));
        let start = async |sections: String, role: &str| {
            let setup = prepare(database, broker, sections).await;
            let arguments = [role.to_owned()].into_iter().chain(setup.urls.iter().cloned()).collect();
            let own_seed = seed * 2 + u64::from(role == "keep");
            let processes = Processes::start(setup.world.dir.clone(), replicas, arguments, own_seed);
            Self { queue: setup.world.queue.clone(), processes, setup }
        };
        let b = start(orders.clone(), "keep").await;
        let sections = format!("{}[outbox.events]\nrouting_key = '{}'", orders.replace("declare = {}\n", ""), b.queue);
        let a = start(sections, "forward").await;
        broker.declare(&a.queue).await;
        [a, b]
    }
}

async fn prepare(database: &Database, broker: &Broker, sections: String) -> Setup {
    let world = World::on(&database.server_url(), &broker.urls()[0]).await;
    let (serial, numbers) = (world.db.serial(), world.db.numbers(0..ACCOUNTS));
    world
        .db
        .run(&format!(
            "create table applied (at {serial}, n int); create table accounts (id int primary key, balance bigint);
             insert into accounts select n, {OPENING_BALANCE} from {numbers}"
        ))
        .await;
    let urls = database.urls_for(&world).await;
    let database_paths = join_all(urls.iter().map(|url| Proxy::to(url))).await;
    let broker_paths = join_all(broker.urls().iter().map(|url| Proxy::to(url))).await;
    let setup = Setup { world, sections, urls, database_paths, broker_paths };
    setup.configure(500);
    let mut migrate = tokio::process::Command::from(setup.world.command());
    assert!(migrate.arg("migrate").output().await.unwrap().status.success());
    setup
}
