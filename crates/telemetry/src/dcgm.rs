//! The names and units of dcgm-exporter's metrics, for the readers and for the exported files.
//!
//! Version 4.9 renamed nearly all of them, and moved to bytes, hertz, seconds and ratios.

use crate::Field::{self, *};
use crate::throttle;

/// One metric of the exporter.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Metric {
    /// Its name.
    pub name: &'static str,
    /// What it measures.
    pub field: Field,
    /// Its value times this factor is in the field's unit.
    pub factor: f64,
}

const RATIO: f64 = 100.0;
const BYTES: f64 = 1.0 / (1024.0 * 1024.0);
const HERTZ: f64 = 1e-6;
/// The violation counters are in nanoseconds, whatever an older exporter's help text says.
const NANOSECONDS: f64 = 1e-9;

const fn metric(name: &'static str, field: Field, factor: f64) -> Metric {
    Metric { name, field, factor }
}

/// The metrics of version 1, which later versions still offer in a compatibility file.
pub const VERSION_1: &[Metric] = &[
    metric("dcgm_gpu_utilization", Util, 1.0),
    metric("dcgm_mem_copy_utilization", MemCopyUtil, 1.0),
    metric("dcgm_fb_used", VramUsed, 1.0),
    metric("dcgm_fb_free", VramFree, 1.0),
    metric("dcgm_fb_total", VramTotal, 1.0),
    metric("dcgm_gpu_temp", Temp, 1.0),
    metric("dcgm_power_usage", Power, 1.0),
    metric("dcgm_sm_clock", SmClock, 1.0),
    metric("dcgm_thermal_violation", ThermalViolation, NANOSECONDS),
    metric("dcgm_power_violation", PowerViolation, NANOSECONDS),
    metric("dcgm_xid_errors", Xid, 1.0),
    metric("dcgm_fi_prof_gr_engine_active", EngineActive, RATIO),
    metric("dcgm_fi_prof_sm_occupancy", SmOccupancy, RATIO),
];

/// The metrics of versions 2 to 4.8. Of two for one field, the usual one comes first.
pub const UNTIL_4_8: &[Metric] = &[
    metric("DCGM_FI_DEV_GPU_UTIL", Util, 1.0),
    metric("DCGM_FI_DEV_MEM_COPY_UTIL", MemCopyUtil, 1.0),
    metric("DCGM_FI_DEV_FB_USED", VramUsed, 1.0),
    metric("DCGM_FI_DEV_FB_FREE", VramFree, 1.0),
    metric("DCGM_FI_DEV_FB_RESERVED", VramReserved, 1.0),
    metric("DCGM_FI_DEV_FB_TOTAL", VramTotal, 1.0),
    metric("DCGM_FI_DEV_GPU_TEMP", Temp, 1.0),
    metric("DCGM_FI_DEV_SLOWDOWN_TEMP", SlowdownTemp, 1.0),
    metric("DCGM_FI_DEV_POWER_USAGE", Power, 1.0),
    metric("DCGM_FI_DEV_POWER_MGMT_LIMIT", PowerLimit, 1.0),
    metric("DCGM_FI_DEV_ENFORCED_POWER_LIMIT", PowerLimit, 1.0),
    metric("DCGM_FI_DEV_SM_CLOCK", SmClock, 1.0),
    metric("DCGM_FI_DEV_MAX_SM_CLOCK", MaxSmClock, 1.0),
    metric("DCGM_FI_DEV_CLOCKS_EVENT_REASONS", ThrottleReasons, 1.0),
    metric("DCGM_FI_DEV_CLOCK_THROTTLE_REASONS", ThrottleReasons, 1.0),
    metric("DCGM_FI_DEV_THERMAL_VIOLATION", ThermalViolation, NANOSECONDS),
    metric("DCGM_FI_DEV_POWER_VIOLATION", PowerViolation, NANOSECONDS),
    metric("DCGM_FI_DEV_XID_ERRORS", Xid, 1.0),
    metric("DCGM_FI_PROF_GR_ENGINE_ACTIVE", EngineActive, RATIO),
    metric("DCGM_FI_PROF_SM_OCCUPANCY", SmOccupancy, RATIO),
];

/// The utilisation of version 4.9. DCGM 4.6 had this name as an alias of the field in percent.
pub const UTIL_RATIO: &str = "DCGM_FI_DEV_GPU_UTIL_RATIO";

/// The metrics of version 4.9 and later. They have [`CLOCK_EVENTS`] in place of the throttle bits.
pub const SINCE_4_9: &[Metric] = &[
    metric(UTIL_RATIO, Util, RATIO),
    metric("DCGM_FI_DEV_MEMORY_UTIL_RATIO", MemCopyUtil, RATIO),
    metric("DCGM_FI_DEV_FB_USED_BYTES", VramUsed, BYTES),
    metric("DCGM_FI_DEV_FB_FREE_BYTES", VramFree, BYTES),
    metric("DCGM_FI_DEV_FB_RESERVED_BYTES", VramReserved, BYTES),
    metric("DCGM_FI_DEV_FB_CAPACITY_BYTES", VramTotal, BYTES),
    metric("DCGM_FI_DEV_GPU_TEMP_CELSIUS", Temp, 1.0),
    metric("DCGM_FI_DEV_GPU_TEMP_SLOWDOWN_CELSIUS", SlowdownTemp, 1.0),
    metric("DCGM_FI_DEV_BOARD_POWER_WATTS", Power, 1.0),
    metric("DCGM_FI_DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS", PowerLimit, 1.0),
    metric("DCGM_FI_DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS", PowerLimit, 1.0),
    metric("DCGM_FI_DEV_SM_CLOCK_HERTZ", SmClock, HERTZ),
    metric("DCGM_FI_DEV_SM_MAX_CLOCK_HERTZ", MaxSmClock, HERTZ),
    metric("DCGM_FI_DEV_GPU_THERMAL_THROTTLE_SECONDS_TOTAL", ThermalViolation, 1.0),
    metric("DCGM_FI_DEV_GPU_POWER_THROTTLE_SECONDS_TOTAL", PowerViolation, 1.0),
    metric("DCGM_FI_DEV_XID_ERROR", Xid, 1.0),
    metric("DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO", EngineActive, RATIO),
    metric("DCGM_FI_PROF_SM_OCCUPANCY_RATIO", SmOccupancy, RATIO),
];

/// How many readings within a window had each throttle bit. The label `clock_event` names the bit.
pub const CLOCK_EVENTS: &str = "DCGM_EXP_CLOCK_EVENTS_COUNT";

/// The values of that label, each with its bit.
pub const CLOCK_EVENT_BITS: [(&str, u32); 8] = [
    ("gpu_idle", throttle::IDLE),
    ("clocks_setting", throttle::APPLICATION_CLOCKS),
    ("power_cap", throttle::SW_POWER_CAP),
    ("hw_slowdown", throttle::HW_SLOWDOWN),
    ("sync_boost", throttle::SYNC_BOOST),
    ("sw_thermal", throttle::SW_THERMAL),
    ("hw_thermal", throttle::HW_THERMAL),
    ("hw_power_brake", throttle::POWER_BRAKE),
];

/// Clock events are used only if their label `window_size_in_ms` has at most this many digits. A count
/// over the exporter's default of five minutes does not say whether the GPU is throttled now.
pub const CLOCK_EVENTS_WINDOW_DIGITS: usize = 5;
