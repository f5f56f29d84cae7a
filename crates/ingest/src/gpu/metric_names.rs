//! Which metric of which exporter is which field, and in what unit.

use gpublame_telemetry::Field::{self, *};

const FROM_RATIO: f64 = 100.0;
const FROM_BYTES: f64 = 1.0 / (1024.0 * 1024.0);
const FROM_HERTZ: f64 = 1e-6;
/// DCGM's violation counters are in nanoseconds, whatever an older exporter's help text says.
const FROM_NANOSECONDS: f64 = 1e-9;
/// Google's DCGM receiver makes "bytes" by multiplying MiB by a million.
const FROM_GOOGLES_BYTES: f64 = 1e-6;

/// Every metric name below begins with one of these prefixes.
pub const PREFIXES: [&str; 5] = [Field::METRIC_PREFIX, "DCGM_FI_", "gpu.", "nvml.gpu.", "hw.gpu."];

/// The field that a series holds, and the factor that gives the field's unit.
pub fn field<'a>(name: &str, label: impl Fn(&str) -> Option<&'a str>) -> Option<(Field, f64)> {
    if let Some(name) = name.strip_prefix("DCGM_FI_") {
        // A Collector adds `_total` to counters.
        return dcgm(name.strip_suffix("_total").unwrap_or(name));
    }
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

fn dcgm(name: &str) -> Option<(Field, f64)> {
    Some(match name {
        "DEV_GPU_UTIL" | "DEV_GPU_UTIL_RATIO" => (Util, 1.0),
        "DEV_MEM_COPY_UTIL" => (MemCopyUtil, 1.0),
        "PROF_GR_ENGINE_ACTIVE" => (EngineActive, FROM_RATIO),
        "PROF_SM_OCCUPANCY" => (SmOccupancy, FROM_RATIO),
        "DEV_FB_USED" => (VramUsed, 1.0),
        "DEV_FB_FREE" => (VramFree, 1.0),
        "DEV_FB_RESERVED" => (VramReserved, 1.0),
        "DEV_FB_TOTAL" => (VramTotal, 1.0),
        "DEV_GPU_TEMP" | "DEV_GPU_TEMP_CELSIUS" => (Temp, 1.0),
        "DEV_SLOWDOWN_TEMP" => (SlowdownTemp, 1.0),
        "DEV_POWER_USAGE" | "DEV_BOARD_POWER_WATTS" => (Power, 1.0),
        "DEV_POWER_MGMT_LIMIT" | "DEV_ENFORCED_POWER_LIMIT" => (PowerLimit, 1.0),
        "DEV_SM_CLOCK" => (SmClock, 1.0),
        "DEV_MAX_SM_CLOCK" => (MaxSmClock, 1.0),
        "DEV_CLOCK_THROTTLE_REASONS" | "DEV_CLOCKS_EVENT_REASONS" => (ThrottleReasons, 1.0),
        "DEV_THERMAL_VIOLATION" => (ThermalViolation, FROM_NANOSECONDS),
        "DEV_POWER_VIOLATION" => (PowerViolation, FROM_NANOSECONDS),
        "DEV_XID_ERRORS" => (Xid, 1.0),
        _ => return None,
    })
}
