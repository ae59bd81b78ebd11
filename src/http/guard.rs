//! Who may use the operator's page, and what a browser may do with it.

use crate::config::{Secret, read_token};
use axum::{
    Json,
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use serde_json::json;
use std::net::IpAddr;
use subtle::ConstantTimeEq;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub async fn guard(State(token): State<Option<Secret>>, request: Request, next: Next) -> Response {
    let mut response = match refusal(token.as_ref(), request.headers(), request.uri().path().starts_with("/api/")) {
        Some((status, error)) => (status, Json(json!({ "error": error }))).into_response(),
        None => next.run(request).await,
    };
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// The page's own files hold no data, so they need no token.
fn refusal(token: Option<&Secret>, headers: &HeaderMap, is_api: bool) -> Option<(StatusCode, &'static str)> {
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = text("host").unwrap_or_default();
    match token {
        Some(secret) if is_api => {
            let given = text("authorization").and_then(|value| value.strip_prefix("Bearer ")).unwrap_or_default();
            let matches = read_token(secret).is_ok_and(|token| token.as_bytes().ct_eq(given.as_bytes()).into());
            (!matches).then_some((StatusCode::UNAUTHORIZED, "the token is missing or wrong"))
        }
        Some(_) => None,
        // Another site's name that resolves to this address is DNS rebinding.
        None if !is_loopback(host) => {
            Some((StatusCode::FORBIDDEN, "without a token, open this page as localhost or 127.0.0.1"))
        }
        None => {
            let other_origin = text("origin").is_some_and(|origin| origin.strip_prefix("http://") != Some(host));
            let other_site = text("sec-fetch-site").is_some_and(|site| !matches!(site, "same-origin" | "none"));
            (is_api && (other_origin || other_site))
                .then_some((StatusCode::FORBIDDEN, "requests from other sites are refused"))
        }
    }
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}
