//! Where in a message a value is found.

use super::fields::PROPERTY_NAMES;
use crate::text;
use std::{fmt, str::FromStr};

#[derive(Debug, Clone, PartialEq)]
pub enum Selector {
    Property(String),
    Header(String),
    /// The steps of a JSON pointer.
    Json(Vec<String>),
    RoutingKey,
    BodyHash,
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let properties = || PROPERTY_NAMES.into_iter().filter(|name| *name != "headers");
        match typed.split_once(':') {
            None if typed == "routing_key" => Ok(Self::RoutingKey),
            None if typed == "body_hash" => Ok(Self::BodyHash),
            Some(("property", name)) if properties().any(|known| known == name) => Ok(Self::Property(name.into())),
            Some(("property", name)) => {
                Err(format!("AMQP has no property `{name}`{}", text::suggestion(name, properties())))
            }
            Some(("header", name)) if name.trim() != name => {
                Err(format!("remove the space around the name in `{typed}`"))
            }
            Some(("header", name)) if (1..=255).contains(&name.len()) => Ok(Self::Header(name.into())),
            Some(("json", pointer)) if pointer.is_empty() || pointer.starts_with('/') => Ok(Self::Json(
                pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~")).collect(),
            )),
            Some(("json", path)) => Err(format!(
                "a JSON pointer starts with a slash; did you mean `json:/{}`?",
                path.trim_start_matches(['$', '.', ' ']).replace('.', "/")
            )),
            _ => Err(format!(
                "`{typed}` is not a selector: use property:NAME, header:NAME, json:/pointer, routing_key or body_hash"
            )),
        }
    }
}

/// This spelling is stored in the database, and compared there.
impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Property(name) => write!(out, "property:{name}"),
            Self::Header(name) => write!(out, "header:{name}"),
            Self::Json(path) => {
                out.write_str("json:")?;
                path.iter().try_for_each(|step| write!(out, "/{}", step.replace('~', "~0").replace('/', "~1")))
            }
            Self::RoutingKey => out.write_str("routing_key"),
            Self::BodyHash => out.write_str("body_hash"),
        }
    }
}

/// "a or b"
pub fn either(selectors: &[Selector]) -> String {
    selectors.iter().map(Selector::to_string).collect::<Vec<_>>().join(" or ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_text(rng: &mut fastrand::Rng) -> String {
        let pieces = ["a", "0", "1", "/", "~", "~0", "~1", ":", " ", ".", "$", "é", "type", "headers"];
        (0..rng.usize(..5)).map(|_| pieces[rng.usize(..pieces.len())]).collect()
    }

    #[test]
    fn whatever_parses_is_spelled_so_that_it_parses_to_the_same() {
        let (mut rng, mut parsed) = (fastrand::Rng::with_seed(4), 0);
        for _ in 0..5000 {
            let kind = rng.choice(["json:", "json:/", "header:", "property:", "routing_key", "body_hash", ""]).unwrap();
            let Ok(selector) = format!("{kind}{}", random_text(&mut rng)).parse::<Selector>() else { continue };
            parsed += 1;
            assert_eq!(selector.to_string().parse(), Ok(selector));
        }
        assert!(parsed > 1000);
    }

    #[test]
    fn a_pointer_has_the_steps_that_serde_json_takes() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..5000 {
            let pointer = format!("/{}", random_text(&mut rng));
            let Ok(Selector::Json(path)) = format!("json:{pointer}").parse() else { panic!("{pointer}") };
            let document =
                path.iter().rev().fold(true.into(), |inner: serde_json::Value, step| serde_json::json!({step: inner}));
            assert_eq!(document.pointer(&pointer), Some(&true.into()), "{pointer}");
        }
    }
}
