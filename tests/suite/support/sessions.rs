//! Getting in the way of a database's other sessions.

use super::{Db, Engine, until};

impl Db {
    /// Keeps every sidecar from storing a batch, until this connection's transaction ends.
    pub async fn block_intake(&self) {
        self.run(self.engine.pick(
            "begin; select pg_advisory_xact_lock(postbox.lock_class('intake'), id) from postbox.inboxes",
            "begin; select * from postbox_tallies for update",
            "begin immediate",
        ))
        .await;
    }

    /// Waits until this many sessions of this database wait for a lock, in a statement that has this text. Nobody can
    /// see that on SQLite.
    pub async fn until_waiting(&self, count: usize, [postgres, mysql]: [&str; 2]) {
        let waiting = match self.engine {
            Engine::Postgres => format!(
                "pg_stat_activity where wait_event_type = 'Lock' and datname = current_database()
                 and query like '%{postgres}%'"
            ),
            _ => format!(
                "information_schema.processlist where db = database() and id <> connection_id() and time >= 1
                 and info like '%{mysql}%'"
            ),
        };
        until("they wait", async || self.sessions(&format!("select 1 from {waiting}")).await.len() >= count).await;
    }

    /// MySQL fails to list its sessions while one of them runs a statement with bytes in it.
    async fn sessions(&self, select: &str) -> Vec<i64> {
        let mut rows = None;
        until(select, async || {
            rows = self.attempt(select).await.ok();
            rows.is_some()
        })
        .await;
        rows.unwrap().iter().map(|row| row.get(0)).collect()
    }

    /// Ends each other session of this database for which `chosen` says so.
    pub async fn end_other_sessions(&self, mut chosen: impl FnMut() -> bool) {
        let others = self.engine.pick(
            "select pid from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()
             and backend_type = 'client backend'",
            "select id from information_schema.processlist where db = database() and id <> connection_id()",
            "select 1 where 0",
        );
        for id in self.sessions(others).await.into_iter().filter(|_| chosen()) {
            // It may have ended by itself.
            let _ =
                self.attempt(&format!("{}({id})", self.engine.pick("select pg_terminate_backend", "kill ", ""))).await;
        }
    }
}
