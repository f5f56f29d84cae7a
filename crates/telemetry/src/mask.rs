//! Keeps of a span's name what is plainly a word of a route or an operation, and masks the rest.
//!
//! A name is a row of terms between punctuation, and a term is parts joined by `-`, `_` or `.`. A part
//! stays if it is spelt as programmers spell words, versions and models. Nothing here knows the shape of
//! a passport or a card, so an id of an unforeseen kind is masked too.
//!
//! Masking is idempotent. A name that an earlier release has masked gives, masked again, what its
//! original gives now, so one operation has one name in old and new files.

/// What stands in place of an id.
pub const ID: &str = "{id}";
/// [`ID`] as one character, while a name is being masked.
const MARK: char = '\u{fffc}';
const QUOTES: &str = "'\"`‘’‚“”„«»‹›「」『』＂＇";
const JOINERS: [char; 4] = ['-', '_', '.', '+'];

/// The most digits of a number that is kept: one that stands alone (`HTTP 200`), one that is joined
/// to a word (`bge-1024`), and several in a row that are (`mobilenet_v2_1.0_224`).
const LONE_DIGITS: usize = 3;
const JOINED_DIGITS: usize = 4;
const VERSION_DIGITS: usize = 5;
/// Up to this length a part may be an abbreviation, such as `w600k`. A longer one must read like words.
const SHORT: usize = 8;

/// `GET /users/42/docs?name=Ann` becomes `GET /users/{id}/docs`.
pub fn name(text: &str) -> String {
    let is_punctuation = |c: char| " /:._-".contains(c);
    let is_plain = |part: &str| part.bytes().all(|b| b.is_ascii_alphabetic()) && is_word(part);
    if text.split(is_punctuation).all(is_plain) {
        return text.to_owned();
    }
    let marked = text.replace(ID, MARK.encode_utf8(&mut [0; 4]));
    let (text, is_quoted) = before_quote(before_query(&marked));
    let mut terms = terms(text);
    mask_numbers(&mut terms);
    let mut masked = String::from_iter(terms.iter().flat_map(|term| [term.gap, &term.text]));
    if is_quoted {
        masked.extend(['\'', MARK, '\'']);
    }
    masked.replace(MARK, ID)
}

/// A `?` that stands by itself is a placeholder of SQL, and any other begins a query string.
fn before_query(text: &str) -> &str {
    let begins_query = |&(at, _): &(usize, &str)| {
        let follows_path =
            text[..at].ends_with(|c: char| c.is_alphanumeric() || c == MARK || "/}_-".contains(c));
        text[at + 1..].starts_with(|c: char| follows_path || !" ,;)".contains(c))
    };
    text.match_indices('?').find(begins_query).map_or(text, |(at, _)| &text[..at])
}

/// Escapes, apostrophes and truncation hide where quoted text ends, so a name ends at its first quote.
fn before_quote(text: &str) -> (&str, bool) {
    let mut quotes = text.match_indices(|c| QUOTES.contains(c));
    let Some((at, quote)) = quotes.next() else { return (text, false) };
    let is_apostrophe = quote == "'"
        && quotes.next().is_none()
        && text[..at].ends_with(char::is_alphabetic)
        && text[at + 1..].starts_with(|c: char| c.is_lowercase() || c == MARK);
    if is_apostrophe { (text, false) } else { (&text[..at], true) }
}

/// A term, masked, and the punctuation before it.
struct Term<'a> {
    gap: &'a str,
    text: String,
}

/// The last term is empty if the name ends in punctuation.
fn terms(mut rest: &str) -> Vec<Term<'_>> {
    let is_gap = |c: char| c.is_whitespace() || "/\\:=,;#()[]{}<>*?!|&$^~".contains(c);
    let mut terms = Vec::new();
    while !rest.is_empty() {
        let (gap, after) = rest.split_at(rest.find(|c| !is_gap(c)).unwrap_or(rest.len()));
        let end = after.find(is_gap).unwrap_or(after.len());
        let (end, text) = match colon_address(after) {
            Some(end) => (end, MARK.into()),
            None => (end, mask_term(&after[..end])),
        };
        terms.push(Term { gap, text });
        rest = &after[end..];
    }
    terms
}

/// The length of the IPv6 or MAC address with which a text begins. Its groups would pass one by one.
fn colon_address(text: &str) -> Option<usize> {
    let address = text.split(|c: char| !c.is_ascii_hexdigit() && c != ':').next()?;
    let is_whole = !text[address.len()..].starts_with(char::is_alphanumeric);
    let has_groups = address.contains("::") || address.matches(':').count() >= 5;
    (is_whole && has_groups && digits(address) > 0).then_some(address.len())
}

/// Keeps the words before an id and the lower-case words after it: `passport_{id}.jpg`.
fn mask_term(term: &str) -> String {
    let is_address = term.split_once('@').is_some_and(|(_, host)| host.contains(['.', MARK]));
    let is_encoded = term.split('%').skip(1).any(|rest| rest.get(..2).is_some_and(is_hex));
    let is_hex_id = term.chars().all(|c| c.is_ascii_hexdigit() || "-.+".contains(c))
        && digits(term) > VERSION_DIGITS;
    if is_address || is_encoded || is_hex_id || (term.contains('\'') && term.contains(MARK)) {
        return MARK.into();
    }
    let is_joiner = |c: char| JOINERS.contains(&c) || "@%'".contains(c);
    let pieces = Vec::from_iter(term.split_inclusive(is_joiner));
    let parts = Vec::from_iter(pieces.iter().map(|piece| piece.trim_end_matches(is_joiner)));
    let (mut is_id, mut at) = (vec![false; parts.len()], 0);
    for run in parts.chunk_by(|a, b| is_number(a) && is_number(b)) {
        let all: usize = run.iter().map(|part| digits(part)).sum();
        let is_kept = match run {
            [part] if !is_number(part) => is_word(part),
            [_] => all <= JOINED_DIGITS,
            // Four numbers are an IPv4 address.
            _ => all <= VERSION_DIGITS && run.len() < 4,
        };
        is_id[at..at + run.len()].fill(!is_kept);
        at += run.len();
    }
    let Some((first, last)) = is_id.iter().position(|&it| it).zip(is_id.iter().rposition(|&it| it))
    else {
        return term.into();
    };
    let is_before = |part: &&str| digits(part) == 0 && !(part.len() >= SHORT && is_hex(part));
    let is_after = |part: &&str| {
        part.len() > 1 && part.bytes().all(|b| b.is_ascii_lowercase()) && !is_hex(part)
    };
    let first = parts[..first].iter().rposition(is_before).map_or(0, |at| at + 1);
    let last = last + parts[last..].iter().rposition(|part| !is_after(part)).unwrap_or(0);
    let joiner = &pieces[last][parts[last].len()..];
    format!("{}{MARK}{joiner}{}", pieces[..first].concat(), pieces[last + 1..].concat())
}

/// Numbers with only spaces or brackets between them are one number, as on a card or a telephone.
fn mask_numbers(terms: &mut Vec<Term>) {
    let is_numeric = |term: &Term| {
        term.text.chars().all(|c| c.is_numeric() || c == MARK || JOINERS.contains(&c))
            && term.text.contains(|c| !JOINERS.contains(&c))
    };
    let goes_on = |term: &&Term| is_numeric(term) && term.gap.chars().all(|c| " :()".contains(c));
    let mut at = 0;
    while at < terms.len() {
        if is_numeric(&terms[at]) {
            let end = at + 1 + terms[at + 1..].iter().take_while(goes_on).count();
            let (first, run) = (&terms[at], &terms[at..end]);
            let is_value = first.gap.ends_with(['/', '=', '#']) && is_number(&first.text);
            let is_port = first.gap == ":" && run.len() == 1 && is_number(&first.text);
            let most = if is_port { JOINED_DIGITS } else { LONE_DIGITS };
            if is_value
                || run.iter().any(|term| term.text.contains(MARK))
                || run.iter().map(|term| digits(&term.text)).sum::<usize>() > most
            {
                if run[1..].iter().any(|term| term.gap.contains(')')) {
                    terms[at].gap = terms[at].gap.trim_end_matches('(');
                }
                terms[at].text = MARK.into();
                terms.drain(at + 1..end);
            }
        }
        at += 1;
    }
}

fn digits(text: &str) -> usize {
    text.chars().filter(|c| c.is_numeric()).count()
}

fn is_number(part: &str) -> bool {
    !part.is_empty() && part.chars().all(char::is_numeric)
}

fn is_hex(part: &str) -> bool {
    part.bytes().all(|b| b.is_ascii_hexdigit())
}

/// Whether a part is spelt like a word (`ModelInfer`), or like the name of a version or a model (`resnet152`).
fn is_word(part: &str) -> bool {
    let all_digits = digits(part);
    if !part.is_ascii() {
        return all_digits <= 1 && !part.contains(MARK);
    }
    if all_digits == 0 {
        return part.len() <= SHORT
            || (part.contains(is_vowel)
                && (part.len() < 12 || has_long_words(part) || has_vowels(part)));
    }
    let unversioned = part.trim_end_matches(char::is_numeric).strip_suffix(['v', 'V']);
    let stem = unversioned.filter(|stem| part.len() - stem.len() <= 3).unwrap_or(part);
    let numbers = stem.split(|c: char| !c.is_numeric()).filter(|run| !run.is_empty()).count();
    let (has_lower, has_upper) =
        (stem.contains(char::is_lowercase), stem.contains(char::is_uppercase));
    let ends_in_number = stem.ends_with(char::is_numeric);
    let is_token = all_digits > JOINED_DIGITS
        || (part.len() >= SHORT && is_hex(part))
        || (part.len() >= 20 && all_digits > 2);
    match numbers {
        _ if is_token => false,
        0 => is_word(stem),
        // Documents' numbers are in capitals. Of operations' words only short ones are: `FP16`, `RESNET50`.
        1 if !has_lower => {
            digits(stem) <= LONE_DIGITS && stem.len() <= if ends_in_number { SHORT } else { 6 }
        }
        1 if digits(stem) > LONE_DIGITS && !(ends_in_number && stem.len() >= 7) => false,
        1 if stem.len() <= SHORT => true,
        1 if !has_upper && ends_in_number => stem.contains(is_vowel),
        1 => has_vowels(stem) && mean_word_length(stem) >= 3.0,
        _ if stem.len() <= SHORT => {
            has_lower && !stem[..stem.len() - 1].contains(char::is_uppercase)
        }
        _ => numbers == 2 && has_lower && has_long_words(stem) && has_vowels(stem),
    }
}

fn is_vowel(c: char) -> bool {
    "aeiouy".contains(c.to_ascii_lowercase())
}

/// About two fifths of the letters of words are vowels, and under a quarter of random letters.
fn has_vowels(part: &str) -> bool {
    4 * part.matches(is_vowel).count() >= part.len() - digits(part)
}

/// Random letters change their case every other time.
fn has_long_words(part: &str) -> bool {
    mean_word_length(part) >= 4.0
}

/// A word begins after a digit, and at a capital that follows a small letter.
fn mean_word_length(part: &str) -> f64 {
    let is_one_word = |a: &u8, b: &u8| {
        a.is_ascii_digit() == b.is_ascii_digit()
            && !(a.is_ascii_lowercase() && b.is_ascii_uppercase())
    };
    let words = part.as_bytes().chunk_by(is_one_word).filter(|word| !word[0].is_ascii_digit());
    (part.len() - digits(part)) as f64 / words.count() as f64
}

#[cfg(test)]
mod tests {
    use super::name;

    /// Each name, what format 1 stored of it, and what is stored now.
    const MASKED: &[[&str; 3]] = &[
        ["GET /users/42/docs?name=Ann Lee", "GET /users/{id}/docs", "GET /users/{id}/docs"],
        ["GET /find(all)?who=Ann", "GET /find(all)?who=Ann", "GET /find(all)"],
        ["GET /c/3f2b8c1e-9a4d-4e6f-b1aa-0c5d7e9f1234/x", "GET /c/{id}/x", "GET /c/{id}/x"],
        ["case-3f2b8c1e-9a4d-4e6f-b1aa-0c5d7e9f1234", "case-{id}", "case-{id}"],
        ["notify ann.lee@example.com", "notify {id}", "notify {id}"],
        ["notify pat.o'neil@example.com", "notify pat.o'{id}", "notify {id}"],
        ["GET /by/ann%20lee", "GET /by/ann%20lee", "GET /by/{id}"],
        ["passport_X1234567.jpg", "passport_{id}.jpg", "passport_{id}.jpg"],
        ["GET /document/C9TK41PWZ/mrz", "GET /document/C9TK41PWZ/mrz", "GET /document/{id}/mrz"],
        ["check c9tk41pwz", "check c9tk41pwz", "check {id}"],
        ["check RSSMRA85T10A562S", "check {id}", "check {id}"],
        ["tax BNZPM2501K", "tax BNZPM2501K", "tax {id}"],
        ["call +44-7700-900123", "call {id}", "call {id}"],
        ["call +49 30 901820 now", "call +49 30 {id} now", "call {id} now"],
        ["call (212) 555 0187", "call (212) 555 0187", "call {id}"],
        ["charge 5500 0000 0000 0004", "charge 5500 0000 0000 0004", "charge {id}"],
        ["scan-219-09-9999.pdf", "scan-219-09-9999.pdf", "scan-{id}.pdf"],
        ["dial 9.9.9.9:8000", "dial 9.9.9.9:8000", "dial {id}"],
        ["dial fe80::1ff:fe23:4567", "dial fe80::1ff:fe23:4567", "dial {id}"],
        ["GET /a/usr_kTqZwLpXvRbn", "GET /a/usr_kTqZwLpXvRbn", "GET /a/usr_{id}"],
        ["GET /a/x7Kp2Qw9-aZ", "GET /a/x7Kp2Qw9-aZ", "GET /a/{id}"],
        ["WHERE n = 'Ann' AND m = 'Lee'", "WHERE n = '{id}' AND m = '{id}'", "WHERE n = '{id}'"],
        ["WHERE n = 'D\\'Arcy Ann'", "WHERE n = '{id}'Arcy Ann'", "WHERE n = '{id}'"],
        ["person(name: \"Ann Lee\")", "person(name: \"Ann Lee\")", "person(name: '{id}'"],
        ["screen «Ann Lee", "screen «Ann Lee", "screen '{id}'"],
    ];

    #[test]
    fn what_is_no_word_goes_and_an_old_name_meets_its_new_one() {
        for [raw, earlier, masked] in MASKED {
            assert_eq!([raw, earlier, masked].map(|text| name(text)), [*masked; 3]);
        }
    }

    #[test]
    fn routes_operations_models_and_placeholders_stay() {
        for kept in [
            "POST /v1beta1/verify/{session_id}/<int:page> http send",
            "/inference.GRPCInferenceService/ModelInfer",
            "Travel2Controller.getByIdAndIsOk S3GetObject",
            "resnet152 w600k_r50 2d106det yolov8n ResNet50V2 ch_PP-OCRv4_det arcface1024",
            "Qwen2.5-VL-7B llama-3.1-8b mixtral-8x7B mobilenet_v2_1.0_224 FP16 SHA256",
            "HTTP/1.1 GET",
            "stage 2",
            "reader.kyc.svc:9080/*",
            "celery@worker-1 face::decode",
            "SELECT a WHERE b = ? AND c=? AND d IN ($1, %s)",
            "the applicant's turn",
            "人脸识别 Prüfung",
        ] {
            assert_eq!(name(kept), kept);
        }
    }
}
