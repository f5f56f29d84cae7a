//! Masks the parts of a span's name that identify a person or a request.
//!
//! Masking is idempotent, and also bounds the number of different names.

/// What stands in place of an id.
pub const ID: &str = "{id}";

/// Model names hold a few digits (`resnet152`, `w600k`); ids, dates and phone numbers hold more.
const ID_DIGITS: usize = 6;
/// From this length, a run of hex digits or of mixed letters and digits is taken for a token.
const HEX_LENGTH: usize = 8;
const TOKEN_LENGTH: usize = 20;

/// `GET /users/42/docs?name=Ann` becomes `GET /users/{id}/docs`.
pub fn name(text: &str) -> String {
    if !text.bytes().any(|b| b.is_ascii_digit() || matches!(b, b'?' | b'@' | b'\'')) {
        return text.to_owned();
    }
    let text = without_literals(without_query(text));
    let mut masked = String::with_capacity(text.len());
    let mut in_path = false;
    for piece in text.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        mask_word(word, in_path, &mut masked);
        masked.push_str(&piece[word.len()..]);
        in_path = piece.ends_with(['/', '=', '#']);
    }
    masked
}

fn is_separator(c: char) -> bool {
    c.is_whitespace() || "/:=,;#()[]\"'".contains(c)
}

/// A `?` that follows a space or an operator is an SQL placeholder, not a query string.
fn without_query(text: &str) -> &str {
    let query = text.match_indices('?').find(|&(at, _)| {
        let follows_path =
            text[..at].ends_with(|c: char| c.is_alphanumeric() || "/}_-".contains(c));
        follows_path && at + 1 < text.len()
    });
    query.map_or(text, |(at, _)| &text[..at])
}

/// Replaces what stands between single quotes, as in an SQL statement used as a name.
fn without_literals(text: &str) -> String {
    let parts: Vec<&str> = text.split('\'').collect();
    let closed = |i: usize| i % 2 == 1 && i + 1 < parts.len();
    let masked = parts.iter().enumerate().map(|(i, part)| if closed(i) { ID } else { part });
    masked.collect::<Vec<_>>().join("'")
}

fn mask_word(word: &str, in_path: bool, out: &mut String) {
    let is_number = !word.is_empty() && word.bytes().all(|b| b.is_ascii_digit());
    let is_address =
        word.contains("%40") || word.split_once('@').is_some_and(|(_, at)| at.contains('.'));
    let spelt_in_hex = word.bytes().all(|b| b.is_ascii_hexdigit() || b"-.+".contains(&b));
    if is_address || (is_number && in_path) || (spelt_in_hex && digits(word) >= ID_DIGITS) {
        return out.push_str(ID);
    }
    let joiners = ['-', '_', '.'];
    let mut in_id = false;
    for piece in word.split_inclusive(joiners) {
        let part = piece.trim_end_matches(joiners);
        // The short groups of a UUID or a phone number belong to the id before them.
        let continues = in_id && !part.is_empty() && part.bytes().all(|b| b.is_ascii_hexdigit());
        if continues {
            out.pop();
        } else {
            in_id = is_id(part);
            out.push_str(if in_id { ID } else { part });
        }
        out.push_str(&piece[part.len()..]);
    }
}

fn digits(text: &str) -> usize {
    text.bytes().filter(u8::is_ascii_digit).count()
}

fn is_id(part: &str) -> bool {
    let hex = part.len() >= HEX_LENGTH && part.bytes().all(|b| b.is_ascii_hexdigit());
    digits(part) >= ID_DIGITS
        || (hex && digits(part) > 0)
        || (part.len() >= TOKEN_LENGTH && digits(part) > 2)
}

#[cfg(test)]
mod tests {
    use super::name;

    #[test]
    fn ids_addresses_and_query_strings_go() {
        for (raw, masked) in [
            ("GET /users/42/docs?name=Ann Lee", "GET /users/{id}/docs"),
            ("GET /c/3f2b8c1e-9a4d-4e6f-b1aa-0c5d7e9f1234/x", "GET /c/{id}/x"),
            ("case-3f2b8c1e-9a4d-4e6f-b1aa-0c5d7e9f1234", "case-{id}"),
            ("notify ann.lee@example.com", "notify {id}"),
            ("passport_X1234567.jpg", "passport_{id}.jpg"),
            ("call +44-7700-900123", "call {id}"),
            ("SELECT * FROM t WHERE n = 'Ann Lee'", "SELECT * FROM t WHERE n = '{id}'"),
        ] {
            assert_eq!(name(raw), masked);
            assert_eq!(name(masked), masked);
        }
    }

    #[test]
    fn models_versions_and_placeholders_stay() {
        for kept in [
            "POST /v1/verify",
            "resnet152",
            "w600k_r50",
            "HTTP/1.1 GET",
            "SELECT a WHERE b = ? AND c=?",
        ] {
            assert_eq!(name(kept), kept);
        }
    }
}
