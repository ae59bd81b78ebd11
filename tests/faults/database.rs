//! The database that both services use, and what can befall it.

use crate::{
    service::Service,
    support::{Db, Engine, Server, World, setting, until},
};
use std::{cell::Cell, time::Duration};
use tokio::time::{sleep, timeout};
use url::Url;

/// Only what postbox itself makes durable survives a crash.
const POSTGRES: &str = "synchronous_commit = off\nwal_writer_delay = 2s\nmax_connections = 80\nwal_keep_size = 1GB";

pub struct Database {
    pub engine: Engine,
    /// None for SQLite, and two for PostgreSQL with a synchronous standby.
    nodes: Vec<Server>,
    primary: Cell<usize>,
}

/// A connection to the first node that is not a standby.
pub async fn writable(urls: &[String]) -> Option<Db> {
    for url in urls {
        if let Ok(Ok(db)) = timeout(Duration::from_secs(5), Db::try_connect(url)).await
            && let Ok(rows) = db.attempt(db.engine.pick("select pg_is_in_recovery()", "select 0", "select 0")).await
            && !rows[0].get::<bool>(0)
        {
            return Some(db);
        }
    }
    None
}

impl Database {
    pub async fn start(with_standby: bool) -> Self {
        let (engine, mut nodes) = (Engine::of(&setting("POSTBOX_TEST_DATABASE_URL")), Vec::new());
        match engine {
            Engine::Postgres if with_standby => {
                let settings = format!("{POSTGRES}\nsynchronous_standby_names = '*'");
                let (primary, standby) = (Server::database().start_with(&settings).await, Server::database());
                standby.run("follow", &[primary.dir.to_str().unwrap()]).await;
                nodes = vec![primary, standby.start_with(&settings).await];
            }
            Engine::Postgres => nodes.push(Server::database().start_with(POSTGRES).await),
            Engine::Mysql => nodes.push(Server::database().start_with("max-connections=80").await),
            Engine::Sqlite => {}
        }
        Self { engine, nodes, primary: 0.into() }
    }

    pub fn has_standby(&self) -> bool {
        self.nodes.len() > 1
    }

    fn primary(&self) -> &Server {
        &self.nodes[self.primary.get()]
    }

    pub fn server_url(&self) -> String {
        if self.nodes.is_empty() { setting("POSTBOX_TEST_DATABASE_URL") } else { self.primary().url.clone() }
    }

    /// On MySQL, as a user to whom `read_only` applies.
    pub async fn urls_for(&self, world: &World) -> Vec<String> {
        let (name, mut url) = (&world.queue, Url::parse(&world.database_url).unwrap());
        if self.engine == Engine::Mysql {
            world.db.run(&format!("create user {name} identified by 'secret'; grant all on {name}.* to {name}")).await;
            url.set_username(name).and(url.set_password(Some("secret"))).unwrap();
        }
        let on = |node: &Server| {
            let mut url = url.clone();
            url.set_port(Url::parse(&node.url).unwrap().port()).unwrap();
            url.into()
        };
        if self.nodes.is_empty() { vec![url.into()] } else { self.nodes.iter().map(on).collect() }
    }

    pub fn owner_url(&self, service: &Service) -> String {
        match self.engine {
            Engine::Sqlite => service.setup.urls[0].clone(),
            _ => Url::parse(&self.server_url()).unwrap().join(&service.queue).unwrap().into(),
        }
    }

    pub async fn connect(&self, service: &Service) -> Db {
        let mut db = None;
        until("the database is there", async || {
            db = writable(&service.setup.urls).await;
            db.is_some()
        })
        .await;
        db.unwrap()
    }

    /// `how` is stop or kill.
    pub async fn restart(&self, how: &str, spell: Duration) {
        self.primary().run(how, &[]).await;
        sleep(spell).await;
        self.primary().run("start", &[]).await;
    }

    pub async fn fill_disk(&self, spell: Duration) {
        self.primary().run("fill", &[]).await;
        sleep(spell + Duration::from_secs(1)).await;
        self.restart("kill", Duration::ZERO).await;
    }

    pub async fn read_only(&self, spell: Duration) {
        let db = Db::connect(&self.server_url()).await;
        for setting in ["on", "off"] {
            if self.engine == Engine::Postgres {
                db.run(&format!("alter system set default_transaction_read_only = {setting}")).await;
                db.run("select pg_reload_conf()").await;
            } else {
                db.run(&format!("set global read_only = {setting}")).await;
            }
            sleep(if setting == "on" { spell } else { Duration::ZERO }).await;
        }
    }

    /// Takes every free connection, and those that it frees by ending the service's sessions.
    pub async fn use_up_connections(&self, service: &Service, spell: Duration) {
        let (db, mut taken) = (self.connect(service).await, Vec::new());
        for _ in 0..2 {
            while let Ok(one) = Db::try_connect(&self.server_url()).await {
                taken.push(one);
            }
            db.end_other_sessions(|| true).await;
        }
        sleep(spell).await;
    }

    /// The old primary comes back as the new one's standby. Until then no synchronous commit ends.
    pub async fn fail_over(&self) {
        let old = self.primary();
        old.run("kill", &[]).await;
        self.primary.set(1 - self.primary.get());
        assert!(Db::connect(&self.server_url()).await.value::<bool>("select pg_promote()").await);
        old.run("follow", &[self.primary().dir.to_str().unwrap()]).await;
        old.run("start", &[]).await;
    }
}
