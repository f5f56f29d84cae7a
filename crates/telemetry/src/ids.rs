//! Trace and span ids. They print as lower-case hex, and zero is never a valid id.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $int:ty, $bytes:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
        pub struct $name(pub $int);

        impl $name {
            /// Reads hex in either case. Short ids are padded on the left, as Jaeger and Zipkin need.
            pub fn from_hex(text: &str) -> Option<Self> {
                let valid = text.len() <= 2 * $bytes && text.bytes().all(|b| b.is_ascii_hexdigit());
                <$int>::from_str_radix(text, 16).ok().filter(|&id| valid && id != 0).map(Self)
            }

            /// Reads the big-endian form of OTLP and of the store.
            pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
                let id = <$int>::from_be_bytes(bytes.try_into().ok()?);
                (id != 0).then_some(Self(id))
            }

            /// The big-endian form.
            pub fn to_bytes(self) -> [u8; $bytes] {
                self.0.to_be_bytes()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:0width$x}", self.0, width = 2 * $bytes)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                if to.is_human_readable() { to.collect_str(self) } else { self.to_bytes().serialize(to) }
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                if from.is_human_readable() {
                    let text = String::deserialize(from)?;
                    Self::from_hex(&text).ok_or_else(|| serde::de::Error::custom("not a hex id"))
                } else {
                    Ok(Self(<$int>::from_be_bytes(Deserialize::deserialize(from)?)))
                }
            }
        }
    };
}

id!(
    /// The 16-byte id of a trace.
    TraceId, u128, 16
);
id!(
    /// The 8-byte id of a span.
    SpanId, u64, 8
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_and_upper_case_ids_print_padded_in_lower_case() {
        assert_eq!(TraceId::from_hex("AB").unwrap().to_string(), format!("{}ab", "0".repeat(30)));
    }

    #[test]
    fn zero_signs_and_wrong_lengths_are_not_ids() {
        for text in ["", "00", "+1", "xyz", "11111111111111111"] {
            assert_eq!(SpanId::from_hex(text), None, "{text}");
        }
        assert_eq!(SpanId::from_bytes(&[1; 7]), None);
    }
}
