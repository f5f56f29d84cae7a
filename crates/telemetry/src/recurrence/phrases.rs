//! Finds the phrases of a name, a route or a host that could be a person's name, and says where each stands.
//!
//! `vocabulary.txt` lists words of software. It leaves out those that are also common names, such as
//! "mark" and "page". A word that it lacks is only slower to be kept.

use std::net::IpAddr;
use std::ops::Range;
use std::sync::LazyLock;

use rustc_hash::FxHashSet;

use crate::text::{has_any, words};

static VOCABULARY: LazyLock<FxHashSet<&str>> =
    LazyLock::new(|| include_str!("vocabulary.txt").split_whitespace().collect());
const ENDINGS: [&str; 8] = ["", "s", "es", "d", "ed", "r", "er", "ing"];
/// The words that come before an operation's own name.
const PREAMBLE: &str =
    "get head post put patch delete options http api rest v select insert update";
/// What follows one of these words says who is meant.
const BEFORE_A_PERSON: [&str; 15] = [
    "user",
    "u",
    "applicant",
    "customer",
    "person",
    "people",
    "name",
    "profile",
    "account",
    "member",
    "subject",
    "passport",
    "selfie",
    "email",
    "by",
];
/// Collections whose members are parts of the system.
const OF_THE_SYSTEM: [&str; 5] = ["models", "predictions", "apis", "services", "tasks"];
const FILE_EXTENSIONS: [&str; 10] =
    [".jpg", ".jpeg", ".png", ".pdf", ".heic", ".tif", ".webp", ".mp4", ".mov", ".webm"];
const INTERNAL_DOMAINS: [&str; 3] = [".svc", ".cluster.local", ".internal"];

/// What kind of text is searched.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Source {
    Name,
    Route,
    Host,
}

/// Where a phrase stands.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Place {
    /// Where programmers name an operation or a machine.
    Head,
    /// Where they put a parameter: after `name=`, under `/users/`, or in a file's name.
    Parameter,
    Elsewhere,
}

/// Some text from one unfamiliar word to the last that stands with it.
#[derive(Debug, Clone, PartialEq)]
pub struct Phrase {
    pub range: Range<usize>,
    /// The text around it that is the same whatever it holds.
    pub context: String,
    pub place: Place,
    /// Whether it is spelt and placed as a programmer's identifier is.
    pub looks_like_code: bool,
    /// Whether it is several unfamiliar words, as a first name and a surname are.
    pub looks_like_a_name: bool,
}

fn is_familiar_word(word: &str) -> bool {
    let is_listed = |stem: &str| stem.len() > 2 && VOCABULARY.contains(stem);
    word.len() == 1
        || VOCABULARY.contains(word)
        || ENDINGS.iter().any(|ending| word.strip_suffix(ending).is_some_and(is_listed))
}

/// The words of a text, without its digits.
fn letters(text: &str) -> Vec<String> {
    words(&text.replace(char::is_numeric, " "))
}

/// Where the stretches of a text lie in which every character passes a test.
fn stretches(text: &str, is_within: impl Fn(char) -> bool) -> Vec<Range<usize>> {
    let mut found: Vec<Range<usize>> = Vec::new();
    for (at, c) in text.char_indices().filter(|&(_, c)| is_within(c)) {
        match found.last_mut().filter(|last| last.end == at) {
            Some(last) => last.end += c.len_utf8(),
            None => found.push(at..at + c.len_utf8()),
        }
    }
    found
}

/// The phrases of a text, in order.
pub fn find(text: &str, source: Source) -> Vec<Phrase> {
    if source == Source::Host && text.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() {
        return vec![];
    }
    // Accents and the vowel signs of many scripts are not alphanumeric.
    let is_letter = |c: char| c.is_alphanumeric() || !(c.is_ascii() || c.is_whitespace());
    let joiners = if source == Source::Host { "-_" } else { "-_.+@' ," };
    let mut phrases = Vec::new();
    let mut context = String::new();
    let mut copied = 0;
    for field in stretches(text, |c| is_letter(c) || joiners.contains(c)) {
        let mut parts = stretches(&text[field.clone()], is_letter);
        parts.retain(|part| {
            !letters(&text[field.clone()][part.clone()]).iter().all(|word| is_familiar_word(word))
        });
        let Some((first, last)) = parts.first().zip(parts.last()) else { continue };
        let range = field.start + first.start..field.start + last.end;
        if is_placeholder(&text[..field.start], &text[field]) {
            continue;
        }
        context.push_str(&text[copied..range.start]);
        copied = range.end;
        phrases.push(match source {
            Source::Host => in_host(text, range),
            _ => in_name(text, range, context.clone(), source),
        });
    }
    phrases
}

/// Whether a phrase is letters that end in a word of software, as `idlist` and `seatMatrixReport` do.
fn is_compound(phrase: &str) -> bool {
    /// Too many names end in a shorter word.
    const SHORTEST: usize = 4;
    let lower = phrase.to_ascii_lowercase();
    lower.bytes().all(|b| b.is_ascii_lowercase())
        && (1..=lower.len().saturating_sub(SHORTEST)).any(|at| VOCABULARY.contains(&lower[at..]))
}

/// A route's template names its parameters, as in `/{case_ref}`, `/:ref` or `/<int:page>`, and holds no value.
fn is_placeholder(before: &str, field: &str) -> bool {
    let segment = before.rsplit_once('/').map_or("", |(_, segment)| segment);
    segment.starts_with(['{', '<', ':'])
        && !segment.contains(['}', '>', ' '])
        && field.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// A person's name is mostly several words, and none of them is one of software.
fn is_one_identifier(phrase: &str) -> bool {
    let words = letters(phrase);
    words.len() == 1 || words.iter().any(|word| word.len() > 1 && is_familiar_word(word))
}

fn in_host(host: &str, range: Range<usize>) -> Phrase {
    let after = &host[range.end..];
    let label = host[..range.end].rsplit('.').next().unwrap_or_default().to_owned()
        + after.split('.').next().unwrap_or_default();
    let is_internal = !host.contains('.') || INTERNAL_DOMAINS.iter().any(|end| host.ends_with(end));
    let is_numbered = label.contains(char::is_numeric);
    let is_domain = after.matches('.').count() <= 1;
    Phrase {
        context: after.into(),
        looks_like_a_name: !is_one_identifier(&host[range.clone()]),
        place: if is_internal || is_numbered { Place::Head } else { Place::Elsewhere },
        looks_like_code: is_internal || (is_domain && is_one_identifier(&host[range.clone()])),
        range,
    }
}

fn in_name(text: &str, range: Range<usize>, context: String, source: Source) -> Phrase {
    let before = &text[..range.start];
    let phrase = &text[range.clone()];
    let words_before = letters(before);
    let place = if is_parameter(before, phrase, &text[range.end..]) {
        Place::Parameter
    } else if before.ends_with('/') && !is_one_identifier(phrase) {
        Place::Elsewhere
    } else if words_before.iter().all(|word| has_any(std::slice::from_ref(word), PREAMBLE)) {
        Place::Head
    } else {
        Place::Elsewhere
    };
    let is_proper_noun = before.ends_with(' ')
        && letters(phrase).len() == 1
        && !phrase.starts_with(char::is_lowercase);
    let looks_like_code = source == Source::Name
        && place != Place::Parameter
        && (before.is_empty() || (is_one_identifier(phrase) && !is_proper_noun));
    Phrase { range, context, place, looks_like_code, looks_like_a_name: !is_one_identifier(phrase) }
}

fn is_parameter(before: &str, phrase: &str, after: &str) -> bool {
    let previous = letters(before).pop().unwrap_or_default();
    let is_member = before.ends_with("s/")
        && !OF_THE_SYSTEM.contains(&previous.as_str())
        && !is_compound(phrase);
    let is_assigned = before.trim_end().ends_with(['=', ':', '$']) && !before.ends_with("::");
    let is_file = FILE_EXTENSIONS.iter().any(|extension| {
        format!("{phrase}{after}")
            .to_lowercase()
            .split(['/', ' '])
            .next()
            .is_some_and(|name| name.contains(extension))
    });
    is_member
        || is_assigned
        || is_file
        || phrase.contains(' ')
        || BEFORE_A_PERSON.contains(&previous.trim_end_matches('s'))
}
