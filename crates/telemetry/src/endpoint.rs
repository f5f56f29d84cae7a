//! The host, port and route of a server: for a client span the one that it calls, and for a server
//! span its own. They are stored under the current conventions' keys, whichever keys stated them.
//!
//! A URL may hold a person's name anywhere, and no pattern tells a name from a word. So a route keeps
//! only what is plainly a word of an API. The address of a server's caller is never read.

use http::Uri;

use crate::text::{has_any, words};
use crate::{Attributes, Kind, frameworks, mask};

/// A deeper route is cut here.
const MAX_SEGMENTS: usize = 8;
/// Words that begin a route and say nothing of what it does.
const PREFIXES: &str = "api apis rest public internal external";
const ROUTE_WORDS: &str = "address aml analyze analyse applicants auth batch callback callbacks cases chat check \
    checks classify completions confirm create customers decide decision detect document documents embed \
    embeddings entities evaluate events extract face faces fetch files fraud generate health identity images \
    index infer inference invocations jobs kyc list lists live liveness lookup match matches media messages \
    metrics model models notify oauth ocr pep person persons predict predictions query ready report reports \
    result results risk sanction sanctions scan score screen screening screenings search searches selfie \
    send sessions status submit token upload users validate verification verifications verify version \
    versions watchlist watchlists webhook webhooks";
/// In the URLs of object stores even the first segment may be a file's name.
const OBJECT_STORES: &str = "s3 blob storage minio r2 cdn";

/// The attributes to store for a span's server.
pub(crate) fn attributes(kind: Kind, raw: &Attributes) -> Vec<(&'static str, String)> {
    let get = |keys: &[&str]| {
        let value = |key: &&str| raw.iter().find(|(name, value)| name == key && !value.is_empty());
        keys.iter().find_map(value).map(|(_, value)| value.as_str())
    };
    // A server's span is INTERNAL if it began under the leaked context of an earlier request.
    let is_http = || get(&["http.request.method", "http.method"]).is_some();
    let kind = if kind == Kind::Internal && is_http() { Kind::Server } else { kind };
    let (hosts, ports): (&[&str], &[&str]) = match kind {
        Kind::Client => (
            &[
                "server.address",
                "net.peer.name",
                "http.host",
                "network.peer.address",
                "net.peer.ip",
            ],
            &["server.port", "net.peer.port", "network.peer.port"],
        ),
        Kind::Server => {
            (&["server.address", "http.host", "net.host.name"], &["server.port", "net.host.port"])
        }
        _ => return vec![],
    };
    let uri = |text: &str| text.split(['?', '#', ' ']).next()?.parse::<Uri>().ok();
    let url = get(&["url.full", "http.url"]).and_then(uri);
    let stated = get(hosts).and_then(uri);
    let authorities = || stated.iter().chain(&url).filter_map(Uri::authority);
    let host = authorities().next().map(|authority| authority.host().to_ascii_lowercase());
    let port = get(ports)
        .and_then(|port| port.parse().ok())
        .or_else(|| authorities().find_map(|it| it.port_u16()));
    let path = url.as_ref().map(Uri::path).or_else(|| get(&["url.path", "http.target"]));

    let mut found = Vec::new();
    if kind == Kind::Client {
        let is_object_store =
            host.as_ref().is_some_and(|host| has_any(&words(host), OBJECT_STORES));
        let route = get(&["url.template"])
            .map(mask::name)
            .or_else(|| Some(template(path?, !is_object_store)));
        found.extend(route.map(|route| ("url.template", route)));
    } else {
        // A request for a model that does not exist names none.
        let is_refused = get(&["http.response.status_code", "http.status_code"])
            .is_some_and(|code| code.starts_with('4'));
        let model = path.and_then(frameworks::model_in_path).filter(|_| !is_refused);
        found.extend(model.map(|model| ("model.name", mask::name(model))));
        // A proxy knows no routes, and gives all its spans one name. The path is the client's to choose.
        let path = path.filter(|_| is_http() && get(&["http.route"]).is_none());
        found.extend(path.map(|path| ("url.template", template(path, false))));
        let agent =
            get(&["user_agent.original", "http.user_agent", "user_agent"]).unwrap_or_default();
        let prober = frameworks::PROBERS.into_iter().find(|prober| agent.starts_with(prober));
        found.extend(prober.map(|prober| ("user_agent.name", prober.to_owned())));
    }
    // A gRPC server states only its caller's port, so a port without a host is not kept.
    if let Some(host) = host.filter(|host| host.len() <= 253) {
        found.push(("server.address", host));
        found.extend(port.map(|port| ("server.port", port.to_string())));
    }
    found
}

/// `/v1/people/ann-lee/screen` becomes `/v1/people/{id}/screen`.
fn template(path: &str, mut is_first: bool) -> String {
    let is_version = |text: &str| {
        text.strip_prefix('v').is_some_and(|rest| rest.len() <= 4 && rest.parse::<f32>().is_ok())
    };
    let is_in = |list, word: &String| has_any(std::slice::from_ref(word), list);
    let model = frameworks::model_in_path(path);
    let mut route = String::new();
    for segment in path
        .split('?')
        .next()
        .unwrap_or_default()
        .split('/')
        .filter(|it| !it.is_empty())
        .take(MAX_SEGMENTS)
    {
        let words = words(segment);
        let is_prefix = is_version(segment) || is_in(PREFIXES, &segment.to_owned());
        let is_spelt = segment.bytes().all(|b| b.is_ascii_alphabetic() || b"-_:".contains(&b));
        let is_known = is_spelt && words.iter().all(|word| is_in(ROUTE_WORDS, word));
        // The first word after the prefixes names a collection or an action, and never a person.
        let names_the_api = is_first
            && is_spelt
            && (segment.bytes().all(|b| b.is_ascii_lowercase()) || has_any(&words, ROUTE_WORDS));
        let is_model =
            model.is_some() && segment.split(':').next() == model && mask::name(segment) == segment;
        route.push('/');
        route.push_str(if is_prefix || is_known || names_the_api || is_model {
            segment
        } else {
            mask::ID
        });
        is_first &= is_prefix;
    }
    if route.is_empty() { "/".into() } else { route }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(kind: Kind, raw: &[(&str, &str)]) -> String {
        let raw = raw.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        Vec::from_iter(attributes(kind, &raw).into_iter().map(|(_, value)| value)).join(" ")
    }

    #[test]
    fn a_client_keeps_its_peer_and_nothing_of_a_person() {
        for (url, kept) in [
            (
                "https://ann:pw@Vendor.example/v2/people/ann-lee/screen?name=Ann Lee",
                "/v2/people/{id}/screen vendor.example",
            ),
            ("http://10.0.0.7:8000/api/v1/aml-hits/ann", "/api/v1/aml-hits/{id} 10.0.0.7 8000"),
            ("https://files.example/Ann_Lee.jpg", "/{id} files.example"),
            ("https://kyc.s3.amazonaws.com/ann/front", "/{id}/{id} kyc.s3.amazonaws.com"),
            (
                "http://triton:8000/v2/models/w600k_r50/infer",
                "/v2/models/w600k_r50/infer triton 8000",
            ),
        ] {
            assert_eq!(stored(Kind::Client, &[("http.url", url)]), kept);
            assert_eq!(stored(Kind::Client, &[("url.full", url)]), kept);
        }
    }

    #[test]
    fn a_server_that_states_no_route_keeps_only_the_words_of_an_api() {
        let request = [("http.method", "GET"), ("url.path", "/annlee/status/7")];
        assert_eq!(stored(Kind::Server, &request), "/{id}/status/{id}");
        assert_eq!(stored(Kind::Server, &[request[0], request[1], ("http.route", "/{who}")]), "");
    }

    #[test]
    fn a_server_keeps_its_own_address_and_not_its_callers() {
        let caller = [
            ("net.peer.ip", "203.0.113.9"),
            ("net.peer.port", "4711"),
            ("client.address", "203.0.113.9"),
        ];
        assert_eq!(stored(Kind::Server, &caller), "");
        let own = [("http.host", "10.0.0.7:3000"), ("http.target", "/v2/models/reader/infer")];
        assert_eq!(stored(Kind::Server, &[&caller[..], &own].concat()), "reader 10.0.0.7 3000");
    }
}
