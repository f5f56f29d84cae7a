//! The key that makes several traces one verification, such as a session's id.
//!
//! A key may identify a person, so only its keyed hash is stored. Attributes that are named like the
//! id of one run are hashed even with no setting, so that `doctor` can try them on stored data.

use ring::hmac;

use crate::Attributes;
use crate::text::{has_any, words};

/// The most attributes of one span that are hashed, beside the configured one.
const MAX_CANDIDATES: usize = 3;
/// The words for one run through a pipeline.
const RUN: &str = "session verification case application inquiry onboarding check workflow flow journey \
    attempt job order transaction correlation conversation submission kyc run ticket claim dossier";
/// The words for a person or a thing that many runs share. Such an id is hashed only on request.
const NOT_A_RUN: &str = "user applicant customer person account client tenant device document passport \
    card phone email messaging db http rpc";
const ID: [&str; 6] = ["id", "uuid", "guid", "ref", "reference", "key"];

/// Whether an attribute's name can be that of a key. It is stored beside the hash with no quoting.
pub fn is_valid(attribute: &str) -> bool {
    !attribute.is_empty()
        && attribute.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-/:".contains(&b))
}

/// Whether an attribute is named like an id of any kind.
pub fn is_an_id(attribute: &str) -> bool {
    // The first test is cheap, and rules out nearly all attributes before they are split into words.
    let ends_with = |id: &&str| {
        let tail = attribute.len().checked_sub(id.len()).and_then(|at| attribute.get(at..));
        tail.is_some_and(|tail| tail.eq_ignore_ascii_case(id))
    };
    ID.iter().any(ends_with)
        && is_valid(attribute)
        && words(attribute).last().is_some_and(|last| ID.contains(&last.as_str()))
}

/// Whether an attribute is named like the id of one run, and so is hashed with no setting.
pub fn is_candidate(attribute: &str) -> bool {
    is_an_id(attribute) && {
        let words = words(attribute);
        has_any(&words, RUN) && !has_any(&words, NOT_A_RUN)
    }
}

/// The stored hash of a key's value: the first 64 bits of its HMAC-SHA-256.
pub fn hash(secret: &[u8], value: &str) -> u64 {
    sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), value)
}

fn sign(secret: &hmac::Key, value: &str) -> u64 {
    let tag = hmac::sign(secret, value.as_bytes());
    tag.as_ref().first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

#[derive(Debug, Clone)]
pub(crate) struct Hasher {
    secret: hmac::Key,
    configured: Vec<String>,
}

impl Hasher {
    pub fn new(secret: &[u8], configured: impl IntoIterator<Item = String>) -> Hasher {
        let configured = configured.into_iter().filter(|key| is_valid(key)).collect();
        Hasher { secret: hmac::Key::new(hmac::HMAC_SHA256, secret), configured }
    }

    pub fn is_configured(&self, attribute: &str) -> bool {
        self.configured.iter().any(|key| key == attribute)
    }

    /// The text of [`Correlation::keys`](crate::correlation::Correlation::keys).
    pub fn keys(&self, attributes: &Attributes) -> Option<String> {
        let stated = || attributes.iter().filter(|(_, value)| !value.is_empty());
        let configured =
            self.configured.iter().filter_map(|key| stated().find(|(name, _)| name == key));
        let candidates =
            stated().filter(|(name, _)| !self.is_configured(name) && is_candidate(name));
        let pair =
            |(name, value): &(String, String)| format!("{name}={:016x}", sign(&self.secret, value));
        let mut pairs: Vec<String> =
            configured.chain(candidates.take(MAX_CANDIDATES)).map(pair).collect();
        pairs.sort();
        (!pairs.is_empty()).then(|| pairs.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_id_of_a_run_is_a_candidate_and_that_of_a_person_is_not() {
        assert!(["session.id", "acme.caseRef", "workflow_uuid"].into_iter().all(is_candidate));
        assert!(
            !["user.id", "kyc.applicant_id", "session.valid", "case"].into_iter().any(is_candidate)
        );
    }

    #[test]
    fn the_hash_is_hmac_sha_256_under_the_secret() {
        // Test case 2 of RFC 4231.
        let attributes = vec![("user.id".into(), "what do ya want for nothing?".into())];
        let keys = |configured| Hasher::new(b"Jefe", configured).keys(&attributes);
        assert_eq!(keys(Some("user.id".to_owned())).unwrap(), "user.id=5bdcc146bf60754e");
        assert_eq!(keys(None), None);
    }
}
