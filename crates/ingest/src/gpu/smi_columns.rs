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
pub enum Meaning {
    Time,
    Index,
    Uuid,
    Card,
    Host,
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
    pub meaning: Meaning,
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
        Column { name: name.to_owned(), meaning: meaning(&words.concat().to_lowercase()), unit }
    }

    pub fn is_reading(&self) -> bool {
        matches!(self.meaning, Meaning::Reading(_) | Meaning::Fallback(_) | Meaning::Reason(_))
    }
}

fn meaning(name: &str) -> Meaning {
    use Field::*;
    // From driver 535 on, nvidia-smi answers a query for the second name under the first.
    if let Some(reason) =
        name.strip_prefix("clockseventreasons").or(name.strip_prefix("clocksthrottlereasons"))
    {
        return match reason {
            "active" => Meaning::Reading(ThrottleReasons),
            "gpuidle" => Meaning::Reason(throttle::IDLE),
            "applicationsclockssetting" => Meaning::Reason(throttle::APPLICATION_CLOCKS),
            "swpowercap" => Meaning::Reason(throttle::SW_POWER_CAP),
            "hwslowdown" => Meaning::Reason(throttle::HW_SLOWDOWN),
            "syncboost" => Meaning::Reason(throttle::SYNC_BOOST),
            "swthermalslowdown" => Meaning::Reason(throttle::SW_THERMAL),
            "hwthermalslowdown" => Meaning::Reason(throttle::HW_THERMAL),
            "hwpowerbrakeslowdown" => Meaning::Reason(throttle::POWER_BRAKE),
            "countersswpowercap" => Meaning::Reading(PowerViolation),
            "countersswthermalslowdown" => Meaning::Reading(ThermalViolation),
            _ => Meaning::Other,
        };
    }
    match name {
        "timestamp" | "time" | "datetime" => Meaning::Time,
        "index" | "gpuindex" | "gpu" => Meaning::Index,
        "uuid" | "gpuuuid" => Meaning::Uuid,
        "name" | "gpuname" => Meaning::Card,
        "hostname" | "host" => Meaning::Host,
        "utilizationgpu" => Meaning::Reading(Util),
        "utilizationmemory" => Meaning::Reading(MemCopyUtil),
        "memoryused" => Meaning::Reading(VramUsed),
        "memoryfree" => Meaning::Reading(VramFree),
        "memoryreserved" => Meaning::Reading(VramReserved),
        "memorytotal" => Meaning::Reading(VramTotal),
        "temperaturegpu" => Meaning::Reading(Temp),
        "powerdraw" => Meaning::Reading(Power),
        "powerdrawaverage" | "powerdrawinstant" => Meaning::Fallback(Power),
        "enforcedpowerlimit" => Meaning::Reading(PowerLimit),
        "powerlimit" => Meaning::Fallback(PowerLimit),
        "clockscurrentsm" | "clockssm" => Meaning::Reading(SmClock),
        "clockscurrentgraphics" | "clocksgr" => Meaning::Fallback(SmClock),
        "clocksmaxsm" => Meaning::Reading(MaxSmClock),
        "clocksmaxgraphics" | "clocksmaxgr" => Meaning::Fallback(MaxSmClock),
        _ => Meaning::Other,
    }
}
