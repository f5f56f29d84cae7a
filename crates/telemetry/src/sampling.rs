//! How many traces a sampled one stands for, wherever its sampler has said so.

use crate::{Attributes, RawSpan};

/// Jaeger's samplers state their type and a parameter on the root, under one of these prefixes.
const JAEGER_PREFIXES: [&str; 2] = ["sampler.", "jaeger.sampler."];
/// The types whose parameter is a probability. That of `ratelimiting` is a rate, and that of
/// `lowerbound` is the probability by which the trace was not kept.
const JAEGER_PROBABILISTIC: &str = "probabilistic";
/// Honeycomb's samplers and Refinery state the weight itself.
const WEIGHT_KEY: &str = "SampleRate";

/// The weight that a span states. The tracestate comes first, since later samplers update it.
pub(crate) fn weight(span: &RawSpan) -> Option<f64> {
    of_trace_state(&span.trace_state).or_else(|| of_attributes(&span.attributes))
}

/// The adjusted count of OpenTelemetry's probability sampling: `ot=th:c` gives 4, as did `ot=p:2` before it.
fn of_trace_state(trace_state: &str) -> Option<f64> {
    let entry = trace_state.split(',').find_map(|entry| entry.trim().strip_prefix("ot="))?;
    let field = |prefix| entry.split(';').find_map(|pair| pair.strip_prefix(prefix));
    let Some(hex) = field("th:") else {
        return field("p:")?
            .parse()
            .ok()
            .filter(|power| (0..63).contains(power))
            .map(|power| 2f64.powi(power));
    };
    if !(1..=14).contains(&hex.len()) || !hex.bytes().all(|b| b.is_ascii_hexdigit()) {
        return None;
    }
    let threshold = u64::from_str_radix(hex, 16).ok()? << (4 * (14 - hex.len()));
    Some((1u64 << 56) as f64 / ((1u64 << 56) - threshold) as f64)
}

fn of_attributes(attributes: &Attributes) -> Option<f64> {
    let get = |prefix: &str, key: &str| {
        let found = attributes.iter().find(|(name, _)| name.strip_prefix(prefix) == Some(key));
        found.map(|(_, value)| value.as_str())
    };
    let of_jaeger = |prefix| {
        get(prefix, "type").filter(|&kind| kind == JAEGER_PROBABILISTIC)?;
        get(prefix, "param")?.parse().ok().map(f64::recip)
    };
    let weight = JAEGER_PREFIXES.into_iter().find_map(of_jaeger);
    let weight = weight.or_else(|| get("", WEIGHT_KEY)?.parse().ok());
    weight.filter(|weight| weight.is_finite() && *weight >= 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_threshold_is_padded_on_the_right_and_its_absence_is_not_one() {
        assert_eq!(of_trace_state("a=b, ot=rv:12;th:c"), Some(4.0));
        assert_eq!(of_trace_state("ot=th:0"), Some(1.0));
        assert_eq!(of_trace_state("ot=th:fd70a4").map(f64::round), Some(100.0));
        assert_eq!(of_trace_state("ot=rv:12"), None);
        assert_eq!(of_trace_state("ot=r:5;p:3"), Some(8.0));
        assert_eq!(of_trace_state("ot=p:63"), None);
    }

    #[test]
    fn jaegers_parameter_counts_only_where_it_is_a_probability() {
        let weight = |kind: &str, param: &str| {
            let tags = [("jaeger.sampler.type", kind), ("jaeger.sampler.param", param)];
            of_attributes(&tags.map(|(key, value)| (key.into(), value.into())).into())
        };
        assert_eq!(weight("probabilistic", "0.25"), Some(4.0));
        assert_eq!(weight("ratelimiting", "0.25"), None);
        for impossible in ["0", "-1", "2", "NaN", "true"] {
            assert_eq!(weight("probabilistic", impossible), None, "{impossible}");
        }
    }
}
