//! Whether an inbox's selectors may change. Under other selectors a redelivery is a new event, and applies twice.

use crate::config::Inbox;
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;

/// As stored: each part's selectors, in order.
pub type Selectors = BTreeMap<String, Vec<String>>;

pub fn of(inbox: &Inbox) -> Selectors {
    let spelled = |(part, selectors): (&str, &[_])| (part.into(), selectors.iter().map(ToString::to_string).collect());
    inbox.identity_selectors().into_iter().map(spelled).collect()
}

/// The selectors to store if no event would change its identity, and otherwise the reason to refuse.
///
/// Adding a fallback to the end of a list, or dropping one, changes only which messages are quarantined. The longer
/// list is kept, because events may have been stored under it.
pub fn reconcile(stored: &Selectors, inbox: &Inbox) -> Result<Selectors, String> {
    let (mut merged, mut changes) = (of(inbox), Vec::new());
    for (part, wanted) in &mut merged {
        let old = stored.get(part).cloned().unwrap_or_default();
        if old.is_empty() != wanted.is_empty() || old.iter().zip(&*wanted).any(|(old, new)| old != new) {
            let spell = |list: &[String]| if list.is_empty() { "not set".into() } else { list.join(" or ") };
            changes.push(format!("{part} is {} in the database and {} in this config", spell(&old), spell(wanted)));
        } else if old.len() > wanted.len() {
            *wanted = old;
        }
    }
    if changes.is_empty() {
        return Ok(merged);
    }
    Err(format!(
        "the selectors differ ({}), so a redelivered message could apply twice or out of order; \
         use a config that agrees or, if this one is the newer, run `postbox confirm {}` with it",
        changes.join("; "),
        inbox.name
    ))
}

/// What to store at registration, with its version. Selectors that `may_change` replace the stored ones.
pub fn renew(stored: &Selectors, version: i32, inbox: &Inbox, may_change: bool) -> Result<(Selectors, i32), String> {
    match reconcile(stored, inbox) {
        Err(_) if may_change => Ok((of(inbox), version + 1)),
        reconciled => reconciled.map(|merged| (merged, version)),
    }
}

/// Fingerprints made under different rules are never compared.
pub fn fingerprint_rule(inbox: &Inbox) -> i32 {
    let hash =
        inbox.fingerprint.iter().fold(Sha256::new(), |hash, selector| hash.chain_update(format!("{selector}\0")));
    i32::from_be_bytes(*hash.finalize().first_chunk().expect("the hash has 32 bytes"))
}
