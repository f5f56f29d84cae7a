//! What the columns of nvidia-smi's CSV mean.

use gpublame_telemetry::{Field, throttle};

/// The columns of a file with no header, unless `--columns` says otherwise.
pub const DEFAULT: [&str; 8] = [
    "index",
    "name",
    "utilization.gpu",
    "utilization.memory",
    "memory.used",
    "memory.total",
    "temperature.gpu",
    "power.draw",
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Time,
    Index,
    Uuid,
    Card,
    Host,
    /// Something that differs between GPUs and names none, such as the bus id.
    Mark,
    Reading(Field),
    /// A reading that counts only where the row lacks a better one of its field.
    Fallback(Field),
    /// One bit of the throttle reasons, as `Active` or `Not Active`.
    Reason(u32),
    Other,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Column {
    pub name: String,
    pub role: Role,
    /// The unit in the header's brackets.
    pub unit: Option<String>,
}

impl Column {
    /// Reads `power.draw [W]`, in any letter case, with dots, spaces or underscores between words.
    pub fn new(header: &str) -> Column {
        let header = header.trim().trim_start_matches(['#', '\u{feff}']).trim_matches(['"', ' ']);
        let (name, unit) =
            header.split_once(['[', '(']).map_or((header, None), |(name, unit)| (name, Some(unit)));
        let name = name.trim();
        let words: Vec<&str> =
            name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let unit = unit.map(|unit| unit.trim_matches([']', ')', ' ']).to_owned());
        Column { name: name.to_owned(), role: role(&words.concat().to_lowercase()), unit }
    }

    pub fn is_reading(&self) -> bool {
        matches!(self.role, Role::Reading(_) | Role::Fallback(_) | Role::Reason(_))
    }
}

fn role(name: &str) -> Role {
    use Field::*;
    // From driver 535 on, nvidia-smi calls the throttle reasons clock event reasons.
    if let Some(reason) =
        name.strip_prefix("clockseventreasons").or(name.strip_prefix("clocksthrottlereasons"))
    {
        return match reason {
            "active" => Role::Reading(ThrottleReasons),
            "gpuidle" => Role::Reason(throttle::IDLE),
            "applicationsclockssetting" => Role::Reason(throttle::APPLICATION_CLOCKS),
            "swpowercap" => Role::Reason(throttle::SW_POWER_CAP),
            "hwslowdown" => Role::Reason(throttle::HW_SLOWDOWN),
            "syncboost" => Role::Reason(throttle::SYNC_BOOST),
            "swthermalslowdown" => Role::Reason(throttle::SW_THERMAL),
            "hwthermalslowdown" => Role::Reason(throttle::HW_THERMAL),
            "hwpowerbrakeslowdown" => Role::Reason(throttle::POWER_BRAKE),
            "countersswpowercap" => Role::Reading(PowerViolation),
            "countersswthermalslowdown" => Role::Reading(ThermalViolation),
            _ => Role::Other,
        };
    }
    match name {
        "timestamp" | "time" | "datetime" => Role::Time,
        "index" | "gpuindex" | "gpu" | "gpuid" | "idx" => Role::Index,
        "uuid" | "gpuuuid" => Role::Uuid,
        "name" | "gpuname" => Role::Card,
        "hostname" | "host" | "node" | "nodename" => Role::Host,
        "pcibusid" | "gpubusid" | "pcibus" | "serial" | "gpuserial" => Role::Mark,
        "utilizationgpu" => Role::Reading(Util),
        "utilizationmemory" => Role::Reading(MemCopyUtil),
        "memoryused" => Role::Reading(VramUsed),
        "memoryfree" => Role::Reading(VramFree),
        "memoryreserved" => Role::Reading(VramReserved),
        "memorytotal" => Role::Reading(VramTotal),
        "temperaturegpu" => Role::Reading(Temp),
        "powerdraw" => Role::Reading(Power),
        "powerdrawaverage" | "powerdrawinstant" => Role::Fallback(Power),
        "enforcedpowerlimit" => Role::Reading(PowerLimit),
        "powerlimit" => Role::Fallback(PowerLimit),
        "clockscurrentsm" | "clockssm" => Role::Reading(SmClock),
        "clockscurrentgraphics" | "clocksgr" => Role::Fallback(SmClock),
        "clocksmaxsm" => Role::Reading(MaxSmClock),
        "clocksmaxgraphics" | "clocksmaxgr" => Role::Fallback(MaxSmClock),
        _ => Role::Other,
    }
}
