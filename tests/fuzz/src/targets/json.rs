//! A selector on the first line, and a body after it. The oracle is serde_json.

use super::has_nul;
use crate::message::{
    json::{Json, MAX_DEPTH},
    selector::Selector,
};
use serde_json::Value;

pub fn check(input: &[u8]) {
    let Some((typed, body)) = str::from_utf8(input).ok().and_then(|text| text.split_once('\n')) else { return };
    if let Ok(selector) = typed.parse::<Selector>() {
        assert_eq!(selector.to_string().parse(), Ok(selector));
    }
    let expected = serde_json::from_str::<Value>(body);
    let json = match Json::parse(body) {
        Ok(Some(json)) => json,
        Ok(None) => return assert!(expected.is_err()),
        Err(_) => return assert!(body.matches(['[', '{']).count() > MAX_DEPTH),
    };
    let digest = json.root().digest();
    let pointer = format!("/{typed}");
    let Ok(Selector::Json(path)) = format!("json:{pointer}").parse() else { panic!("{pointer} is a pointer") };
    let found = json.find(&path);
    let scalar = found.and_then(|value| value.scalar());

    // serde_json builds no tree with half a surrogate pair, a huge number or deep nesting.
    let Ok(expected) = expected else { return };
    assert!(!(json.fits_jsonb && has_nul(&expected)));
    let wanted = expected.pointer(&pointer);
    assert_eq!(found.map(|value| serde_json::from_str::<Value>(value.text()).unwrap()).as_ref(), wanted);
    match wanted {
        Some(Value::String(text)) => assert_eq!(scalar.as_deref(), Some(text.as_str())),
        Some(Value::Number(number)) if !number.is_f64() => assert_eq!(scalar.unwrap(), number.to_string()),
        Some(Value::Number(_)) => assert_eq!(scalar.is_none(), found.unwrap().text().contains(['.', 'e', 'E'])),
        _ => assert_eq!(scalar, None),
    }
    if !has_float(&expected) {
        assert_eq!(Json::parse(&format!("{expected:#}")).unwrap().unwrap().root().digest(), digest);
    }
    assert_ne!(Json::parse(&format!("[{body}]")).unwrap().unwrap().root().digest(), digest);
}

/// serde_json may spell one differently, and a digest covers the spelling.
fn has_float(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_float),
        Value::Object(members) => members.values().any(has_float),
        other => other.is_f64(),
    }
}
