//! JSON bodies, read in place: no tree is built, so a number keeps all its digits and memory does not grow.

use serde::de::IgnoredAny;
use sha2::{Digest, Sha256};
use std::{borrow::Cow, collections::BTreeMap};

pub const MAX_DEPTH: usize = 256;
/// PostgreSQL cannot build a jsonb value from many more than this.
const MAX_JSONB_TOKENS: usize = 8_000_000;

/// Valid JSON, no deeper than [`MAX_DEPTH`].
#[derive(Debug, Clone, Copy)]
pub struct Json<'a> {
    text: &'a str,
    pub fits_jsonb: bool,
}

#[derive(Debug)]
pub struct TooDeep;

impl<'a> Json<'a> {
    /// `None` if the text is not JSON.
    pub fn parse(text: &'a str) -> Result<Option<Self>, TooDeep> {
        if serde_json::from_str::<IgnoredAny>(text).is_err() {
            return Ok(None);
        }
        let (mut depth, mut fits_jsonb) = (0, true);
        for (count, token) in Tokens(text).enumerate() {
            match token.as_bytes()[0] {
                b'{' | b'[' if depth == MAX_DEPTH => return Err(TooDeep),
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                b'"' => {
                    fits_jsonb &= !token.contains("\\u") || unquoted(token).is_some_and(|text| !text.contains('\0'))
                }
                b't' | b'f' | b'n' => {}
                _ => fits_jsonb &= is_modest(token),
            }
            fits_jsonb &= count < MAX_JSONB_TOKENS;
        }
        Ok(Some(Self { text, fits_jsonb }))
    }

    /// The value at the end of a path of member names and array indexes. Of two equal names the last counts.
    pub fn find(&self, path: &[String]) -> Option<Value<'a>> {
        path.iter().try_fold(self.root(), |parent, step| match parent.0.as_bytes()[0] {
            b'{' => parent.members().filter(|(name, _)| name.as_deref() == Some(step)).last().map(|(_, value)| value),
            b'[' => parent.children().nth(step.parse().ok().filter(|index: &usize| index.to_string() == *step)?),
            _ => None,
        })
    }

    pub fn root(&self) -> Value<'a> {
        Value(self.text.trim_ascii())
    }
}

/// jsonb refuses some numbers, and would spell `1e100000` out in full.
fn is_modest(number: &str) -> bool {
    let exponent = number.split_once(['e', 'E']).map_or(Ok(0), |(_, exponent)| exponent.parse::<i32>());
    number.len() <= 10_000 && exponent.is_ok_and(|exponent| exponent.unsigned_abs() <= 1000)
}

/// `None` for half a surrogate pair.
fn unquoted(token: &str) -> Option<Cow<'_, str>> {
    match token.contains('\\') {
        true => serde_json::from_str::<String>(token).ok().map(Cow::from),
        false => Some(token[1..token.len() - 1].into()),
    }
}

/// The text of one value inside a [`Json`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Value<'a>(&'a str);

impl<'a> Value<'a> {
    pub fn is_absent(self) -> bool {
        matches!(self.0, "null" | "\"\"")
    }

    /// A string's content, or an integer's digits.
    pub fn scalar(self) -> Option<Cow<'a, str>> {
        if self.0.starts_with('"') {
            return unquoted(self.0);
        }
        self.0.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit()).then(|| self.0.into())
    }

    /// Nothing, unless this is an object.
    pub fn members(self) -> impl Iterator<Item = (Option<Cow<'a, str>>, Value<'a>)> {
        let mut children = self.0.starts_with('{').then(|| self.children()).into_iter().flatten();
        std::iter::from_fn(move || Some((unquoted(children.next()?.0), children.next()?)))
    }

    pub fn text(self) -> &'a str {
        self.0
    }

    /// Both are objects, or both are arrays.
    pub fn is_container_like(self, other: Self) -> bool {
        ['{', '['].into_iter().any(|bracket| self.0.starts_with(bracket) && other.0.starts_with(bracket))
    }

    /// An object's members or an array's items, each with its step in a pointer.
    pub fn parts(self) -> impl Iterator<Item = (String, Value<'a>)> {
        let items = self.0.starts_with('[').then(|| self.children()).into_iter().flatten();
        let members = self.members().map(|(name, value)| (name.unwrap_or_default().into_owned(), value));
        members.chain(items.enumerate().map(|(index, item)| (index.to_string(), item)))
    }

    fn children(self) -> impl Iterator<Item = Value<'a>> {
        let mut tokens = Tokens(&self.0[1..]);
        std::iter::from_fn(move || tokens.value())
    }

    /// A hash that ignores spacing, the order of members, and how strings are escaped.
    pub fn digest(self) -> [u8; 32] {
        digest_next(&mut Tokens(self.0)).unwrap_or_default()
    }
}

/// `None` at a closing bracket.
fn digest_next(tokens: &mut Tokens) -> Option<[u8; 32]> {
    let token = tokens.next()?;
    let mut hash = Sha256::new_with_prefix(&token[..1]);
    match token.as_bytes()[0] {
        b'}' | b']' => return None,
        b'[' => std::iter::from_fn(|| digest_next(tokens)).for_each(|item| hash.update(item)),
        b'{' => {
            let members: BTreeMap<_, _> =
                std::iter::from_fn(|| Some((digest_next(tokens)?, digest_next(tokens)?))).collect();
            members.iter().for_each(|(name, value)| hash.update([*name, *value].as_flattened()));
        }
        b'"' => hash.update(unquoted(token).as_deref().unwrap_or(token)),
        _ => hash.update(token),
    }
    Some(hash.finalize().into())
}

/// The brackets, strings, numbers and words of valid JSON.
struct Tokens<'a>(&'a str);

impl<'a> Tokens<'a> {
    fn skip_separators(&mut self) {
        let start = self.0.bytes().position(|byte| byte > b' ' && byte != b',' && byte != b':');
        self.0 = &self.0[start.unwrap_or(self.0.len())..];
    }

    /// The whole next value, or `None` at a closing bracket.
    fn value(&mut self) -> Option<Value<'a>> {
        self.skip_separators();
        let (start, mut depth) = (self.0, 0usize);
        loop {
            match self.next()? {
                "{" | "[" => depth += 1,
                "}" | "]" => depth = depth.checked_sub(1)?,
                _ => {}
            }
            if depth == 0 {
                return Some(Value(&start[..start.len() - self.0.len()]));
            }
        }
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        self.skip_separators();
        let bytes = self.0.as_bytes();
        let length = match bytes.first()? {
            b'{' | b'}' | b'[' | b']' => 1,
            b'"' => {
                let mut at = 1;
                loop {
                    at += memchr::memchr2(b'"', b'\\', bytes.get(at..)?)?;
                    if bytes[at] == b'"' {
                        break at + 1;
                    }
                    at += 2;
                }
            }
            _ => bytes.iter().position(|byte| *byte <= b' ' || b",]}".contains(byte)).unwrap_or(bytes.len()),
        };
        let (token, rest) = self.0.split_at(length);
        self.0 = rest;
        Some(token)
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use serde_json::json;

    const WORDS: [&str; 8] = ["a", "b", "0", "", "\"}", "\\", "é ,:", "😀["];

    pub fn random_value(rng: &mut fastrand::Rng, depth: usize) -> serde_json::Value {
        let word = |rng: &mut fastrand::Rng| WORDS[rng.usize(..WORDS.len())];
        match rng.usize(if depth == 0 {
            4..6
        } else if depth < 4 {
            0..6
        } else {
            0..4
        }) {
            0 => json!(word(rng)),
            1 => json!(rng.i64(..)),
            2 => json!(f64::from(rng.i16(..)) / 8.0),
            3 => json!(rng.bool().then(|| rng.bool())),
            4 => (0..rng.usize(..4)).map(|_| random_value(rng, depth + 1)).collect(),
            _ => (0..rng.usize(..5)).map(|_| (word(rng), random_value(rng, depth + 1))).collect(),
        }
    }

    fn digest(text: &str) -> [u8; 32] {
        Json::parse(text).unwrap().unwrap().root().digest()
    }

    #[test]
    fn find_agrees_with_serde_json_and_digests_follow_equality() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut found = 0;
        for _ in 0..5000 {
            let (value, other) = (random_value(&mut rng, 0), random_value(&mut rng, 0));
            let (compact, pretty) = (value.to_string(), format!(" {value:#}\n"));
            let path: Vec<String> = (0..rng.usize(..3)).map(|_| WORDS[rng.usize(..WORDS.len())].into()).collect();
            let pointer: String = path.iter().map(|step| format!("/{step}")).collect();
            let ours = Json::parse(&pretty).unwrap().unwrap().find(&path);
            found += usize::from(ours.is_some() && !path.is_empty());
            assert_eq!(ours.map(|value| serde_json::from_str(value.0).unwrap()), value.pointer(&pointer).cloned());
            assert_eq!(digest(&compact), digest(&pretty));
            assert_eq!(digest(&compact) == digest(&other.to_string()), value == other, "{value} {other}");
        }
        assert!(found > 100);
    }

    #[test]
    fn digests_ignore_member_order_and_escapes() {
        assert_eq!(digest(r#"{"a":1,"b":"\u00e9"}"#), digest(r#"{"b":"é","a":1}"#));
        assert_ne!(digest("[1,2]"), digest("[2,1]"));
    }

    #[test]
    fn knows_what_jsonb_refuses() {
        let fits = |text: &str| Json::parse(text).unwrap().unwrap().fits_jsonb;
        assert!([r#""\\u0000""#, r#""\ud83d\ude00""#, "1e308", "false"].into_iter().all(fits));
        assert!(![r#""\u0000""#, r#"{"\ud83d":1}"#, "[1e999999]", "1E-99999999999"].into_iter().any(fits));
        assert!(Json::parse(&("[".repeat(MAX_DEPTH + 1) + &"]".repeat(MAX_DEPTH + 1))).is_err());
    }

    #[test]
    fn an_array_index_has_no_sign_and_no_leading_zero() {
        let json = Json::parse("[7, 8]").unwrap().unwrap();
        let found = ["0", "1", "+1", "01", "00", "-0"].map(|step| json.find(&[step.into()]).map(Value::text));
        assert_eq!(found, [Some("7"), Some("8"), None, None, None, None]);
    }

    #[test]
    fn parts_and_scalars_agree_with_serde_json() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..2000 {
            let value = random_value(&mut rng, 0);
            let (text, mut count) = (format!("{value:#}"), 0);
            for (step, part) in Json::parse(&text).unwrap().unwrap().root().parts() {
                let expected = value.pointer(&format!("/{step}")).unwrap();
                assert_eq!(serde_json::from_str::<serde_json::Value>(part.text()).unwrap(), *expected);
                let scalar = expected.as_str().map(String::from).or(expected.as_i64().map(|number| number.to_string()));
                assert_eq!(part.scalar().map(String::from), scalar);
                assert_eq!(part.is_absent(), expected.is_null() || expected == "");
                count += 1;
            }
            assert_eq!(Some(count), value.as_array().map(Vec::len).or(value.as_object().map(|members| members.len())));
        }
    }
}
