//! dcgm-exporter's series in PromQL: under the names of each version, and always in gpublame's units.

use gpublame_telemetry::{Field, dcgm};

/// The labels that name a GPU. MIG slices share their board's UUID.
pub const GPU: &str = "UUID, uuid, GPU_I_ID";
/// The labels that differ between the rows of one time-sliced GPU.
const WORKLOAD: &str = "pod, namespace, container, exported_pod, exported_namespace, exported_container, \
                        pod_name, pod_namespace, container_name, pod_uid, vgpu";

/// Every series of a field. `shape` puts each metric's name into a selector or a function of one.
pub fn each(field: Field, shape: impl Fn(&str) -> String) -> String {
    let metrics = dcgm::UNTIL_4_8.iter().chain(dcgm::SINCE_4_9);
    let converted =
        metrics.filter(|metric| metric.field == field).map(|metric| match metric.factor {
            1.0 => shape(metric.name),
            factor if factor > 1.0 => format!("{} * {factor}", shape(metric.name)),
            factor => format!("{} / {}", shape(metric.name), factor.recip().round()),
        });
    format!("({})", Vec::from_iter(converted).join(" or "))
}

/// Every series of a field as it is now.
pub fn now(field: Field) -> String {
    each(field, str::to_owned)
}

/// One value for each GPU. A time-sliced one has a row for each pod, which is a copy of the GPU's
/// reading or a share of it, so the largest row is the GPU's own.
pub fn per_gpu(series: &str) -> String {
    format!("max by ({GPU}) ({series})")
}

/// One series for each GPU, with all its labels. A GPU that several pods share keeps none of theirs.
pub fn labelled(series: &str) -> String {
    format!(
        "({series} and on ({GPU}) count by ({GPU}) ({series}) == 1 or on ({GPU}) max without ({WORKLOAD}) ({series}))"
    )
}

/// The clock events that stand for these throttle bits, or all of them, where they are recent enough.
pub fn clock_events(bits: Option<u32>) -> String {
    let events = bits.map(|bits| {
        let names = dcgm::CLOCK_EVENT_BITS.iter().filter(|(_, bit)| bits & bit != 0);
        format!(",clock_event=~\"{}\"", Vec::from_iter(names.map(|(name, _)| *name)).join("|"))
    });
    format!(
        "{}{{window_size_in_ms=~\"[0-9]{{1,{}}}\"{}}}",
        dcgm::CLOCK_EVENTS,
        dcgm::CLOCK_EVENTS_WINDOW_DIGITS,
        events.unwrap_or_default()
    )
}
