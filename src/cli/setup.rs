//! check, migrate and confirm.

use super::{Exit, Session, arguments::Migrate, output};
use crate::{
    config::{Config, Engine, Needs},
    store::{
        self, Grant, Register,
        records::{Severity, Side},
    },
    upkeep::keeper,
};
use anyhow::{Context, Result};
use serde_json::json;
use std::{io::Write, path::Path};

pub fn refuse_config(path: &Path, problems: &str, as_findings: bool) -> Result<Exit> {
    if as_findings {
        output::json(problems.lines().map(|problem| Severity::Error.finding("config", problem)))?;
    } else {
        problems.lines().for_each(output::note);
        if !path.exists() {
            output::note("Name the config file with --config, or with POSTBOX_CONFIG.");
        }
    }
    Ok(Exit::Usage)
}

fn grants(migrate: &Migrate) -> Vec<(String, Grant)> {
    let applications = migrate.grant.iter().map(|role| (role.clone(), Grant::Application));
    applications.chain(migrate.grant_sidecar.iter().map(|role| (role.clone(), Grant::Sidecar))).collect()
}

pub fn print_schema(migrate: &Migrate, config: &Path) -> Result<Exit> {
    if migrate.from > store::SCHEMA_VERSION {
        output::note(format!("The newest schema that this postbox knows is version {}.", store::SCHEMA_VERSION));
        return Ok(Exit::Usage);
    }
    let configured = || Config::load(config, Needs::Database).map_or(Engine::Postgres, |config| config.engine);
    let engine = migrate.print.flatten().unwrap_or_else(configured);
    std::io::stdout().write_all(store::schema_script(engine, migrate.from, &grants(migrate))?.as_bytes())?;
    Ok(Exit::Done)
}

impl Session<'_> {
    pub async fn check(&self) -> Result<Exit> {
        let mut findings = vec![Severity::Ok.finding("config", "is valid")];
        findings.extend(self.operator.check().await);
        if self.json {
            output::json(&findings)?;
        } else {
            let width = findings.iter().map(|finding| finding.subject.len()).max().unwrap_or(0);
            for finding in &findings {
                let severity = format!("{:?}", finding.severity).to_lowercase();
                output::line(format!("{severity:7}  {:width$}  {}", finding.subject, finding.message))?;
            }
        }
        Ok(if findings.iter().any(|finding| finding.severity == Severity::Error) { Exit::Failed } else { Exit::Done })
    }

    pub async fn migrate(&self, migrate: &Migrate) -> Result<Exit> {
        let store = self.operator.store;
        let changes = store.prepare(true).await?;
        for (role, grant) in grants(migrate) {
            store.grant(&role, grant).await.with_context(|| format!("cannot grant to {role}"))?;
        }
        let refusals = keeper::register(store, self.operator.config).await?;
        let granted: Vec<_> = grants(migrate).into_iter().map(|(role, _)| role).collect();
        if self.json {
            output::json([
                json!({ "changed": !changes.is_empty(), "changes": changes, "granted": granted, "refused": refusals }),
            ])?;
        } else {
            if changes.is_empty() {
                output::line("The schema is up to date.")?;
            }
            changes.iter().try_for_each(|done| output::line(format!("{}{}.", done[..1].to_uppercase(), &done[1..])))?;
            granted.iter().try_for_each(|role| output::line(format!("Granted to {role}.")))?;
            refusals.iter().for_each(output::note);
        }
        Ok(if refusals.is_empty() { Exit::Done } else { Exit::Failed })
    }

    pub async fn confirm(&self, name: &str) -> Result<Exit> {
        self.operator.sides_of(name, Some(Side::Inbox)).await?;
        let inbox = self.operator.config.inbox(name).with_context(|| format!("this config has no [inbox.{name}]"))?;
        let (store, wanted) = (self.operator.store, store::selectors::of(inbox));
        let stored = store.selectors_in_use(name).await?.unwrap_or_else(|| wanted.clone());
        let changes = store::selectors::reconcile(&stored, inbox).is_err();
        store.register_inbox(inbox, Register::Confirmed { actor: &self.actor }).await?;
        if self.json {
            output::json([json!({ "name": name, "changed": changes, "was": stored, "selectors": wanted })])?;
        } else if changes {
            for (part, selectors) in wanted.iter().filter(|(part, selectors)| stored.get(*part) != Some(selectors)) {
                output::line(format!(
                    "{part}: was {:?}, is {selectors:?}",
                    stored.get(part).cloned().unwrap_or_default()
                ))?;
            }
            output::line(format!("A sidecar with the old selectors now stores nothing in {name}."))?;
        } else {
            output::line(format!("There is nothing to confirm: {name} accepts this config's selectors."))?;
        }
        Ok(Exit::Done)
    }
}
