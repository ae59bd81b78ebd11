//! Decides which event a delivery is, or why it must not reach the application.

pub mod body;
mod view;

use crate::{
    config::Inbox,
    message::{
        Incoming,
        examined::{Event, Examined, Form, Labels, Reason, Refusal},
        fields::Properties,
        json::{Json, MAX_DEPTH},
    },
    text,
};
use view::View;

/// A batch ends once its decoded bodies pass this, so that small compressed messages cannot fill the memory.
const MAX_DECODED_BYTES: usize = 8 << 20;
/// Below this, a trip to another thread would cost more than the work.
const INLINE_BYTES: usize = 16 << 10;

/// Examines at least the first of the messages, and returns the rest too. The database has room for events of
/// `max_event_bytes`.
pub async fn examine_some(
    inbox: &std::sync::Arc<Inbox>,
    max_event_bytes: usize,
    messages: Vec<Incoming>,
) -> (Vec<Examined>, Vec<Incoming>) {
    let (inbox, small) = (inbox.clone(), messages.iter().map(Incoming::size).sum::<usize>() < INLINE_BYTES);
    let work = move || {
        let (mut batch, mut bytes, mut messages) = (Vec::with_capacity(messages.len()), 0, messages.into_iter());
        for message in messages.by_ref() {
            let mut examined = examine(&inbox, message);
            if let size = examined.size() + examined.headers_json.len()
                && size > max_event_bytes
                && examined.verdict.is_ok()
            {
                examined.verdict = Err(Reason::TooLarge.because(format!(
                    "it takes {size} bytes, and the database has room for {max_event_bytes}; on MySQL and MariaDB, \
                     raise max_allowed_packet"
                )));
            }
            // Refusing a compression bomb takes time, though no memory.
            let is_bomb = examined.verdict.as_ref().is_err_and(|refusal| refusal.reason == Reason::TooLarge);
            bytes += if is_bomb { inbox.max_size } else { examined.size() };
            batch.push(examined);
            if bytes > MAX_DECODED_BYTES {
                break;
            }
        }
        (batch, messages.collect())
    };
    if small { work() } else { tokio::task::spawn_blocking(work).await.expect("examining a message never panics") }
}

fn examine(inbox: &Inbox, message: Incoming) -> Examined {
    let parsed = Properties::parse(&message.properties);
    let properties = parsed.as_ref().unwrap_or(&Properties::EMPTY);
    let mut labels = Labels::default();
    let verdict = match parsed {
        Some(_) => judge(inbox, &message, properties, &mut labels),
        None => Err(Reason::Undecodable.because("its AMQP properties are malformed")),
    };
    let (headers_json, properties_json) = (properties.headers_json(), properties.json(&message.exchange));
    Examined { message, labels, headers_json, properties_json, verdict }
}

/// Fills in the labels that can be read even when it refuses, so that an operator can find the message by them.
fn judge(inbox: &Inbox, message: &Incoming, properties: &Properties, labels: &mut Labels) -> Result<Event, Refusal> {
    let decoded = body::decode(&message.payload, properties, inbox.max_size);
    let body = decoded.as_ref().map_or(&[][..], |body| body.as_deref().unwrap_or(&message.payload));
    let text = text::storable(body);
    let json = text.map_or(Ok(None), Json::parse);
    let view = View { message, properties, body, json: json.as_ref().ok().copied().flatten() };

    let parts = inbox.identity_selectors().map(|(part, selectors)| view.label(part, selectors));
    let refusal = parts.iter().find_map(|part| part.as_ref().err().cloned());
    let [message_id, tenant, source, revision, ordering_key] = parts.map(|part| part.ok().flatten());
    *labels = Labels {
        message_id,
        tenant,
        source,
        revision,
        ordering_key,
        message_type: view.optional_label(&inbox.message_type),
    };

    let decoded = decoded.clone()?;
    let json =
        json.map_err(|_| Reason::Undecodable.because(format!("the JSON is nested more than {MAX_DEPTH} levels deep")))?;
    refusal.map_or(Ok(()), Err)?;
    check_sender(inbox, properties.text("user_id"), labels.tenant.as_deref())?;
    Ok(Event {
        fingerprint: view.fingerprint(&inbox.fingerprint),
        content_type: properties.text("content_type").map(str::to_owned),
        form: match (text, json) {
            (_, Some(json)) if json.fits_jsonb => Form::Json,
            (Some(_), _) => Form::Text,
            (None, _) => Form::Bytes,
        },
        body: decoded,
    })
}

/// The broker refuses a publish whose `user_id` is not the login, so that property can be trusted.
fn check_sender(inbox: &Inbox, user: Option<&str>, tenant: Option<&str>) -> Result<(), Refusal> {
    let Some(senders) = &inbox.senders else { return Ok(()) };
    let fault = match user.map(|user| (user, senders.get(user))) {
        Some((_, Some(allowed))) if allowed.iter().any(|name| name == "*" || Some(name.as_str()) == tenant) => {
            return Ok(());
        }
        Some((user, Some(_))) => {
            format!("the sender `{user}` may not send for the tenant `{}`", tenant.unwrap_or_default())
        }
        Some((user, None)) => format!("the sender `{user}` is not in `senders`"),
        None => "the message has no user_id property, so its sender is unknown".into(),
    };
    Err(Reason::ForbiddenTenant.because(fault))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{fields::tests::random_properties, json::tests::random_value};

    fn inbox() -> Inbox {
        let list = |typed: &str| typed.split_whitespace().map(|selector| selector.parse().unwrap()).collect();
        Inbox {
            name: "orders".into(),
            queue: "orders".into(),
            message_id: list("header:a json:/a property:message_id"),
            tenant: Vec::new(),
            source: Vec::new(),
            revision: Vec::new(),
            ordering_key: list("header:b routing_key"),
            message_type: list("header:c json:/0"),
            fingerprint: list("header:c json:/b"),
            senders: None,
            dead_letter_conflicts: false,
            dead_holds_key: true,
            retry: Default::default(),
            claim_timeout: Default::default(),
            keep_payloads: Default::default(),
            keep_ids: Default::default(),
            max_pending: 1,
            max_size: 200,
            prefetch: 1,
            declare: None,
        }
    }

    #[test]
    fn any_delivery_gets_a_verdict_that_can_be_stored() {
        let (mut rng, inbox, mut verdicts) = (fastrand::Rng::with_seed(12), inbox(), std::collections::BTreeSet::new());
        for _ in 0..3000 {
            let mut parts = [random_properties(&mut rng), random_value(&mut rng, 0).to_string().into(), b"key".into()];
            for part in &mut parts {
                if let (at, 0) = (rng.usize(..part.len()), rng.u8(..4)) {
                    part[at] = if rng.bool() { 0 } else { rng.u8(..) };
                }
            }
            let [properties, payload, routing_key] = parts.map(Into::into);
            let Examined { message, labels, verdict, .. } =
                examine(&inbox, Incoming { properties, payload, routing_key, ..Incoming::default() });
            let detail = verdict.as_ref().err().map(|refusal| refusal.detail.clone());
            let texts = [&labels.message_id, &labels.ordering_key, &labels.message_type, &detail];
            assert!(texts.into_iter().flatten().all(|text| !text.is_empty() && !text.contains('\0')), "{texts:?}");
            verdicts.insert(verdict.as_ref().map_or_else(|refusal| refusal.reason.name(), |_| "accepted"));
            let Ok(event) = verdict else { continue };
            assert!(labels.message_id.is_some() && labels.ordering_key.is_some());
            let form = match serde_json::from_slice::<serde_json::Value>(&message.payload) {
                Ok(_) => Form::Json,
                Err(_) if str::from_utf8(&message.payload).is_ok_and(|text| !text.contains('\0')) => Form::Text,
                Err(_) => Form::Bytes,
            };
            assert_eq!(event.form, form, "{:?}", message.payload);
        }
        assert!(verdicts.iter().eq(&["accepted", "invalid_identity", "missing_identity", "too_large", "undecodable"]));
    }
}
