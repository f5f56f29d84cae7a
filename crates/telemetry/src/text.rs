//! Figures and names as people read them.

use std::borrow::Cow;

/// The longest prefix of `text` that fits in `bytes`.
pub fn clip(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// The words of a name, in lower case: `gpuDevice.id` has gpu, device and id.
pub fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut after_lower = false;
    for c in name.chars() {
        if after_lower && c.is_uppercase() {
            spaced.push(' ');
        }
        after_lower = c.is_lowercase();
        spaced.extend(c.to_lowercase());
    }
    let words = spaced.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(String::from).collect()
}

/// Whether one of `words` is in `list`, whose entries are separated by spaces.
pub fn has_any(words: &[String], list: &str) -> bool {
    list.split_ascii_whitespace().any(|entry| words.iter().any(|word| word == entry))
}

/// Escapes the control characters that could steer a terminal or reorder a line.
pub fn printable(text: &str) -> Cow<'_, str> {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(steers) {
        return Cow::Borrowed(text);
    }
    text.chars()
        .map(|c| if steers(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// A text as one word of a shell command, quoted where it must be.
pub fn shell_word(text: &str) -> String {
    let is_plain = !text.is_empty()
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=+%,@".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// `8114` as `8,114`.
pub fn count(n: impl TryInto<u64>) -> String {
    let digits = n.try_into().unwrap_or(0).to_string();
    let mut text = String::new();
    for (i, digit) in digits.chars().enumerate() {
        if i > 0 && (digits.len() - i).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// `1 span`, `2 spans`, `2 breaches`.
pub fn counted(n: impl TryInto<u64>, noun: &str) -> String {
    let n = n.try_into().unwrap_or(0);
    let ending = match n {
        1 => "",
        _ if noun.ends_with("ch") => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", count(n))
}

/// A share of 1 as a percentage. A small share does not round to 0%, nor a large one to 100%.
pub fn percent(share: f64) -> String {
    let pct = share * 100.0;
    match pct {
        _ if pct == 0.0 || pct == 100.0 => format!("{pct:.0}%"),
        _ if (0.0..0.01).contains(&pct) => "<0.01%".into(),
        _ if (99.99..100.0).contains(&pct) => ">99.99%".into(),
        _ if (0.0..1.0).contains(&pct) || (99.0..100.0).contains(&pct) => {
            format!("{}%", trimmed(pct, 2))
        }
        _ if (0.0..10.0).contains(&pct) => format!("{}%", trimmed(pct, 1)),
        _ => format!("{pct:.0}%"),
    }
}

/// A measured time, rounded: `85 ms`, `1.1 s`, `4.5 min`.
pub fn millis(ms: f64) -> String {
    match ms.abs() {
        ..9.95 => format!("{} ms", trimmed(ms, 1)),
        ..999.5 => format!("{ms:.0} ms"),
        ..120_000.0 => format!("{:.1} s", ms / 1e3),
        ..7_200_000.0 => format!("{} min", trimmed(ms / 6e4, 1)),
        _ => format!("{} h", trimmed(ms / 3.6e6, 1)),
    }
}

/// A time that the user chose, exactly: `8 s`, `1.531 s`, `250 ms`.
pub fn exact_millis(ms: f64) -> String {
    if ms < 1e3 { format!("{} ms", trimmed(ms, 6)) } else { format!("{} s", trimmed(ms / 1e3, 6)) }
}

/// `a, b and c`.
pub fn list<T: AsRef<str>>(items: &[T]) -> String {
    let items: Vec<&str> = items.iter().map(AsRef::as_ref).collect();
    match items.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => items.concat(),
    }
}

/// An error with the errors behind it, in one line.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

fn trimmed(value: f64, decimals: usize) -> String {
    format!("{value:.decimals$}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_read_as_people_write_them() {
        assert_eq!(
            [counted(1_008_114, "breach"), counted(1, "span")],
            ["1,008,114 breaches", "1 span"]
        );
        assert_eq!([0.026, 0.71, 1e-6, 0.9996].map(percent), ["2.6%", "71%", "<0.01%", "99.96%"]);
        assert_eq!([0.0, 85.2, 1140.0, 270e3].map(millis), ["0 ms", "85 ms", "1.1 s", "4.5 min"]);
        assert_eq!([8000.0, 1531.0, 250.0].map(exact_millis), ["8 s", "1.531 s", "250 ms"]);
    }

    #[test]
    fn a_shell_gets_one_word_and_expands_nothing() {
        assert_eq!(["a/b=1", "", "$(x) it's"].map(shell_word), ["a/b=1", "''", r"'$(x) it'\''s'"]);
    }

    #[test]
    fn escape_codes_become_text() {
        assert_eq!(printable("a\u{1b}[2J\né"), "a\\u{1b}[2J\\né");
    }
}
