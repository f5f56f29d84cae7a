//! dcgm-exporter's counters file.

use gpublame_telemetry::Field::{self, *};
use gpublame_telemetry::dcgm;

/// Each field with its help, which may hold no comma.
const FIELDS: [(Field, &str); 17] = [
    (Util, "Time in which a kernel ran"),
    (MemCopyUtil, "Time in which memory was read or written"),
    (VramUsed, "Memory in use"),
    (VramFree, "Free memory"),
    (VramTotal, "All memory"),
    (Temp, "Temperature"),
    (SlowdownTemp, "Temperature at which the board slows down"),
    (Power, "Power drawn"),
    (PowerLimit, "Power limit"),
    (SmClock, "Clock"),
    (MaxSmClock, "Highest clock"),
    (ThrottleReasons, "Why the clock is throttled"),
    (ThermalViolation, "Time throttled for heat"),
    (PowerViolation, "Time throttled for power"),
    (Xid, "Code of the last XID error"),
    (EngineActive, "Time in which the engine was active. MIG slices have no other"),
    (SmOccupancy, "Resident warps"),
];

/// The versions of the exporter that need different files. It stops at a line that it does not take.
#[derive(Clone, Copy, PartialEq)]
enum Versions {
    Three,
    FourUntil8,
    /// It is not known on which side of 4.9 it lies.
    AnyFour,
    Since4_9,
}

impl Versions {
    /// Most tags give DCGM's version and then the exporter's, as in `4.4.2-4.7.1-ubuntu22.04`.
    fn of(tag: &str) -> Option<Versions> {
        let numbers = |part: &str| {
            let mut numbers =
                part.trim_start_matches('v').split('.').map(|n| n.parse::<u32>().ok());
            Some((numbers.next()??, numbers.next().flatten()))
        };
        match tag.split('-').map_while(numbers).last()? {
            (..3, _) => None,
            (3, _) => Some(Versions::Three),
            (4, None) => Some(Versions::AnyFour),
            (4, Some(..9)) => Some(Versions::FourUntil8),
            _ => Some(Versions::Since4_9),
        }
    }

    /// A field's metric and its unit.
    fn metric(self, field: Field) -> Option<(&'static str, &'static str)> {
        let is_new = self == Versions::Since4_9;
        let unit = |old, new| if is_new { new } else { old };
        let unit = match field {
            // Version 4.9 refuses the throttle bits, and every version 4 can count them as events.
            ThrottleReasons if self.counts_events() => {
                return Some((dcgm::CLOCK_EVENTS, "readings"));
            }
            ThrottleReasons if self == Versions::Three => {
                return Some(("DCGM_FI_DEV_CLOCK_THROTTLE_REASONS", "bits"));
            }
            ThrottleReasons => "bits",
            Util | MemCopyUtil => unit("%", "0 to 1"),
            VramUsed | VramFree | VramTotal => unit("MiB", "bytes"),
            Temp | SlowdownTemp => "C",
            Power | PowerLimit => "W",
            SmClock | MaxSmClock => unit("MHz", "Hz"),
            ThermalViolation | PowerViolation => unit("ns", "s"),
            Xid => "0 is none",
            _ => "0 to 1",
        };
        let metrics = if is_new { dcgm::SINCE_4_9 } else { dcgm::UNTIL_4_8 };
        Some((metrics.iter().find(|metric| metric.field == field)?.name, unit))
    }

    fn counts_events(self) -> bool {
        matches!(self, Versions::AnyFour | Versions::Since4_9)
    }
}

/// The file for an exporter's version or image tag, such as `3.3.5`, `4.4.2-4.7.1` or `4.9.0`.
pub fn dcgm_counters(version: &str, interval_ms: i64) -> Result<String, String> {
    let versions = Versions::of(version).ok_or(
        "the exporter's version is its image's tag, such as 3.3.5, 4.4.2-4.7.1 or 4.9.0, and 3 or later",
    )?;
    let name = match versions {
        Versions::Three => "3.x",
        Versions::FourUntil8 => "4.0 to 4.8",
        Versions::AnyFour => "4.x",
        Versions::Since4_9 => "4.9 and later",
    };
    // A window of two intervals always holds a reading.
    let window = match versions.counts_events() {
        true => format!(" --clock-events-count-window-size {}", 2 * interval_ms),
        false => String::new(),
    };
    let mut text = format!(
        "# The counters that gpublame uses, for dcgm-exporter {name}. They replace its default list.\n\
         # Save this as gpublame.csv and start it with the line below. -k adds the pods, so leave it out outside Kubernetes.\n\
         #   dcgm-exporter -f gpublame.csv -c {interval_ms} -k{window}\n\
         # On time-sliced GPUs it names one pod of each, unless its version has --kubernetes-virtual-gpus and gets it.\n\
         # Scrape it every {interval_ms} ms too. Faster scrapes only repeat its values.\n"
    );
    for (field, help) in FIELDS {
        let is_counter = matches!(field, ThermalViolation | PowerViolation);
        let kind = if is_counter { "counter" } else { "gauge" };
        if let Some((metric, unit)) = versions.metric(field) {
            text += &format!("{metric}, {kind}, {help} ({unit})\n");
        }
    }
    Ok(super::sealed(&text))
}
