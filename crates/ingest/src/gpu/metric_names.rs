//! Which metric of which exporter is which field, and in what unit.

use gpublame_telemetry::Field::{self, *};
use gpublame_telemetry::dcgm;

const FROM_RATIO: f64 = 100.0;
pub const FROM_BYTES: f64 = 1.0 / (1024.0 * 1024.0);
const FROM_HERTZ: f64 = 1e-6;
/// Google's DCGM receiver makes "bytes" by multiplying MiB by a million.
const FROM_GOOGLES_BYTES: f64 = 1e-6;

/// Every metric name below begins with one of these prefixes.
pub const PREFIXES: [&str; 10] = [
    Field::METRIC_PREFIX,
    "DCGM_",
    "dcgm_",
    "nv_gpu_",
    SMI_PREFIX,
    "gpu.",
    "nvml.gpu.",
    "hw.gpu.",
    "hw.power",
    "hw.temperature",
];

/// The prefix of nvidia_gpu_exporter's metrics, which it makes from nvidia-smi's output.
pub const SMI_PREFIX: &str = "nvidia_smi_";
/// That exporter gives a GPU's index and kind only in this metric's labels.
pub const SMI_INFO: &str = "nvidia_smi_gpu_info";
pub const SMI_PROCESS: &str = "nvidia_smi_compute_app_used_memory_bytes";

/// The metrics of nvidia_gpu_exporter and of Triton.
const OTHER_EXPORTERS: [(&str, Field, f64); 21] = [
    ("nvidia_smi_utilization_gpu_ratio", Util, FROM_RATIO),
    ("nvidia_smi_utilization_memory_ratio", MemCopyUtil, FROM_RATIO),
    ("nvidia_smi_memory_used_bytes", VramUsed, FROM_BYTES),
    ("nvidia_smi_memory_free_bytes", VramFree, FROM_BYTES),
    ("nvidia_smi_memory_reserved_bytes", VramReserved, FROM_BYTES),
    ("nvidia_smi_memory_total_bytes", VramTotal, FROM_BYTES),
    ("nvidia_smi_temperature_gpu", Temp, 1.0),
    ("nvidia_smi_power_draw_watts", Power, 1.0),
    ("nvidia_smi_power_limit_watts", PowerLimit, 1.0),
    ("nvidia_smi_enforced_power_limit_watts", PowerLimit, 1.0),
    ("nvidia_smi_clocks_current_sm_clock_hz", SmClock, FROM_HERTZ),
    ("nvidia_smi_clocks_max_sm_clock_hz", MaxSmClock, FROM_HERTZ),
    ("nvidia_smi_clocks_event_reasons_active", ThrottleReasons, 1.0),
    ("nvidia_smi_clocks_throttle_reasons_active", ThrottleReasons, 1.0),
    ("nvidia_smi_clocks_event_reasons_counters_sw_thermal_slowdown_seconds", ThermalViolation, 1.0),
    ("nvidia_smi_clocks_event_reasons_counters_sw_power_cap_seconds", PowerViolation, 1.0),
    ("nv_gpu_utilization", Util, FROM_RATIO),
    ("nv_gpu_memory_used_bytes", VramUsed, FROM_BYTES),
    ("nv_gpu_memory_total_bytes", VramTotal, FROM_BYTES),
    ("nv_gpu_power_usage", Power, 1.0),
    ("nv_gpu_power_limit", PowerLimit, 1.0),
];

fn scraped() -> impl Iterator<Item = (&'static str, Field, f64)> {
    let dcgm = [dcgm::UNTIL_4_8, dcgm::SINCE_4_9, dcgm::VERSION_1].into_iter().flatten();
    dcgm.map(|metric| (metric.name, metric.field, metric.factor)).chain(OTHER_EXPORTERS)
}

/// The names to ask a Prometheus for.
pub fn in_prometheus() -> impl Iterator<Item = &'static str> {
    scraped().map(|(name, ..)| name).chain([dcgm::CLOCK_EVENTS, SMI_INFO, SMI_PROCESS])
}

/// Whether a name is another spelling of a known one. A Collector adds `_total` to a counter's name or
/// takes it off, and Azure's Prometheus turns every name to lower case.
pub fn is_spelling(name: &str, known: &str) -> bool {
    fn stem(name: &str) -> &str {
        let is_counter = |stem: &&str| {
            ["violation", "seconds"].iter().any(|end| {
                stem.get(stem.len().saturating_sub(end.len())..)
                    .is_some_and(|own| own.eq_ignore_ascii_case(end))
            })
        };
        let stem = name.strip_suffix("_total").or(name.strip_suffix("_TOTAL"));
        stem.filter(is_counter).unwrap_or(name)
    }
    let shorter = name.strip_suffix("_total").unwrap_or(name);
    [name, shorter].iter().any(|name| stem(name).eq_ignore_ascii_case(stem(known)))
}

/// Where two exporters read one GPU, the one with the lower rank is used.
pub fn rank(name: &str) -> usize {
    [SMI_PREFIX, "nv_gpu_"]
        .iter()
        .position(|prefix| name.starts_with(prefix))
        .map_or(0, |at| at + 1)
}

/// The field that a series holds, and the factor that gives the field's unit.
pub fn field<'a>(name: &str, label: impl Fn(&str) -> Option<&'a str>) -> Option<(Field, f64)> {
    if PREFIXES.iter().all(|prefix| !name.starts_with(prefix)) {
        return None;
    }
    if !name.contains('.') {
        let exact = scraped().find(|(known, ..)| name == *known);
        let found = exact.or_else(|| scraped().find(|(known, ..)| is_spelling(name, known)));
        return found.map(|(_, field, factor)| (field, factor));
    }
    let is_of_gpu = || {
        label("hw.type") == Some("gpu")
            || label("hw.parent").is_some_and(|id| id.to_lowercase().starts_with("gpu"))
    };
    let is_of_memory =
        || label("hw.sensor_location").is_some_and(|place| place.to_lowercase().contains("mem"));
    if let Some(column) = name.strip_prefix(Field::METRIC_PREFIX) {
        return Field::ALL
            .into_iter()
            .find(|field| field.column() == column)
            .map(|field| (field, 1.0));
    }
    let memory = |state: Option<&str>| match state {
        Some("used") | None => Some(VramUsed),
        Some("free") => Some(VramFree),
        Some("reserved") => Some(VramReserved),
        Some(_) => None,
    };
    Some(match name {
        // Google's receivers.
        "gpu.dcgm.utilization" => (EngineActive, FROM_RATIO),
        "gpu.dcgm.sm.occupancy" => (SmOccupancy, FROM_RATIO),
        "gpu.dcgm.memory.bandwidth_utilization" => (MemCopyUtil, FROM_RATIO),
        "gpu.dcgm.temperature" => (Temp, 1.0),
        "gpu.dcgm.clock.frequency" => (SmClock, FROM_HERTZ),
        "gpu.dcgm.memory.bytes_used" => (memory(label("gpu.memory.state"))?, FROM_GOOGLES_BYTES),
        "gpu.dcgm.clock.throttle_duration.time" => match label("gpu.clock.violation")? {
            "thermal" => (ThermalViolation, 1.0),
            "power" => (PowerViolation, 1.0),
            _ => return None,
        },
        "nvml.gpu.utilization" => (Util, FROM_RATIO),
        "nvml.gpu.memory.bytes_used" => (memory(label("memory_state"))?, FROM_BYTES),
        // The semantic conventions. `hw.gpu.memory.utilization` is left out: there it means the share
        // of memory in use, and in OpenLIT's collector the memory controller's activity.
        "hw.gpu.utilization" if matches!(label("hw.gpu.task"), None | Some("general")) => {
            (Util, FROM_RATIO)
        }
        "hw.gpu.memory.usage" => (VramUsed, FROM_BYTES),
        "hw.gpu.memory.free" => (VramFree, FROM_BYTES),
        "hw.gpu.memory.limit" => (VramTotal, FROM_BYTES),
        "hw.gpu.temperature" if label("sensor") != Some("memory") => (Temp, 1.0),
        "hw.temperature" if is_of_gpu() && !is_of_memory() => (Temp, 1.0),
        "hw.power" if label("hw.type") == Some("gpu") => (Power, 1.0),
        "hw.gpu.clock.graphics" => (SmClock, 1.0),
        // A worker's own allocator.
        "gpu.allocator.reserved" => (AllocatorReserved, FROM_BYTES),
        "gpu.allocator.fragmented" => (AllocatorFragmented, FROM_BYTES),
        // OpenLIT's SDK.
        "gpu.utilization" => (Util, 1.0),
        "gpu.temperature" => (Temp, 1.0),
        "gpu.memory.used" => (VramUsed, 1.0),
        "gpu.memory.free" => (VramFree, 1.0),
        "gpu.memory.total" => (VramTotal, 1.0),
        "gpu.power.draw" | "hw.gpu.power.draw" => (Power, 1.0),
        "gpu.power.limit" | "hw.gpu.power.limit" => (PowerLimit, 1.0),
        _ => return None,
    })
}
