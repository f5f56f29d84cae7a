//! The bits of NVML's clock event reasons, which DCGM and nvidia-smi pass on unchanged.

/// Nothing is running.
pub const IDLE: u32 = 0x1;
/// An administrator has set the clocks.
pub const APPLICATION_CLOCKS: u32 = 0x2;
/// The driver holds power at its limit. It flickers on healthy cards under load.
pub const SW_POWER_CAP: u32 = 0x4;
/// The board slowed itself, for heat or for power.
pub const HW_SLOWDOWN: u32 = 0x8;
/// The clock follows another GPU's.
pub const SYNC_BOOST: u32 = 0x10;
/// The driver lowered the clock for heat.
pub const SW_THERMAL: u32 = 0x20;
/// The board lowered the clock for heat.
pub const HW_THERMAL: u32 = 0x40;
/// The power supply asked the board to slow down.
pub const POWER_BRAKE: u32 = 0x80;

/// The bits that mean heat.
pub const THERMAL: u32 = SW_THERMAL | HW_THERMAL;
/// The bits that mean power.
pub const POWER: u32 = SW_POWER_CAP | POWER_BRAKE;
