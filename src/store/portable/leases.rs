//! Leases. Most polls only read.

use super::{
    session::{Pool, Session},
    sql::{names, sql},
};
use crate::{
    error::{Error, Result},
    store::{Grants, connections::LEASE_LIMIT},
};
use std::{collections::HashSet, time::Duration};

#[derive(Default)]
struct Seen {
    grants: Grants,
    /// By sidecars that are alive, this one included.
    taken: HashSet<String>,
}

impl Seen {
    async fn now(session: &mut Session<'_>, me: &str) -> Result<Self> {
        let all = sql!(
            "select l.name, l.holder = ?, s.expires_at > [now]
             from postbox_leases l left join postbox_sidecars s on s.id = l.holder
             union all select 'inbox ' || name, null, null from postbox_inboxes where paused
             union all select 'outbox ' || name, null, null from postbox_outbox_tallies where paused",
            me
        );
        let mut seen = Self::default();
        for row in session.rows(all).await? {
            match (row.text(0)?, row.optional_int(1)?) {
                (name, None) => drop(seen.grants.paused.insert(name)),
                (name, Some(mine)) => {
                    seen.taken.extend(row.flag(2)?.then(|| name.clone()));
                    seen.grants.held.extend((mine != 0).then_some(name));
                }
            }
        }
        Ok(seen)
    }

    fn free<'a>(&self, wanted: &'a [String]) -> Vec<&'a str> {
        wanted.iter().filter(|name| !self.taken.contains(*name)).map(String::as_str).collect()
    }

    fn unwanted(&self, wanted: &[String]) -> Vec<&str> {
        self.grants.held.iter().filter(|name| !wanted.contains(name)).map(String::as_str).collect()
    }
}

pub async fn keep(pool: &Pool, me: &str, wanted: &[String], renew: Option<Duration>) -> Result<Grants> {
    if renew.is_none() {
        let mut session = pool.read().await?;
        let seen = Seen::now(&mut session, me).await?;
        session.release();
        if seen.free(wanted).is_empty() && seen.unwanted(wanted).is_empty() {
            return Ok(seen.grants);
        }
    }
    // Renewals take the lock too, so that none crosses a takeover.
    let mut session = pool.write(LEASE_LIMIT).await?;
    session.lock_names().await?;
    if let Some(term) = renew.map(|term| term.as_millis()) {
        let host = crate::host_name();
        session.run(sql!("replace into postbox_sidecars values (?, ?, [now] + {term})", me, &*host)).await?;
    }
    let mut seen = Seen::now(&mut session, me).await?;
    let (free, unwanted) = (seen.free(wanted), seen.unwanted(wanted));
    if !free.is_empty() || !unwanted.is_empty() {
        let gone = sql!("delete from postbox_leases where name in ").and(names(free.iter().chain(&unwanted).copied()));
        session.run(gone).await?;
        session.insert("postbox_leases", free.into_iter().map(|name| sql!("(?, ?)", name, me)).collect()).await?;
        session.run(sql!("delete from postbox_sidecars where expires_at < [now] - 600000 and id <> ?", me)).await?;
        session.run(sql!("delete from postbox_leases where holder not in (select id from postbox_sidecars)")).await?;
        seen = Seen::now(&mut session, me).await?;
    }
    session.commit().await.map(|()| seen.grants)
}

impl Session<'_> {
    /// Call it under the lock that the lease's next holder would need.
    pub async fn require_lease(&mut self, lease: &str, me: &str) -> Result<()> {
        match self.ids(sql!("select 1 from postbox_leases where name = ? and holder = ?", lease, me)).await?[..] {
            [] => Err(Error::Superseded("another sidecar has taken over".into())),
            _ => Ok(()),
        }
    }
}
