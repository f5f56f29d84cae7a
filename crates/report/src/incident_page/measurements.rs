//! The numbers that an incident's evidence rests on, as a table.

use gpublame_analysis::Measurements;
use gpublame_telemetry::text::{count, millis};

use crate::views::{Table, or_dash, pct};

fn whole(value: f64) -> String {
    count(value.round() as u64)
}

pub fn table(of: &Measurements) -> Table {
    type Row = (&'static str, [Option<f64>; 2], fn(f64) -> String);
    let all: [Row; 17] = [
        ("The slow work, span or hop", [of.took_ms, of.usual_ms], millis),
        ("The calls in its batch", [of.batch, None], whole),
        ("The wait in a queue", [of.wait_ms, None], millis),
        (
            "Requests a second",
            [of.verifications_a_second, of.usual_verifications_a_second],
            |rate| format!("{rate:.2}"),
        ),
        ("Calls a second", [of.calls_a_second, of.usual_calls_a_second], |rate| {
            format!("{rate:.2}")
        }),
        ("Replicas that served", [of.replicas, None], whole),
        ("Replicas that would have held", [of.replicas_needed, None], whole),
        ("GPU utilisation", [of.util_pct, None], pct),
        ("Time with a traced call on the GPU", [of.traced_pct, None], pct),
        ("Clock under load", [of.clock_mhz, of.usual_clock_mhz], |mhz| whole(mhz) + " MHz"),
        ("Temperature", [of.temp_c, None], |degrees| whole(degrees) + " °C"),
        ("Power", [of.power_w, None], |watts| whole(watts) + " W"),
        ("Throttled for heat", [of.thermal_throttled_pct.filter(|&share| share > 0.0), None], pct),
        ("At its power limit", [of.power_capped_pct.filter(|&share| share > 0.0), None], pct),
        ("Memory in use", [of.vram_pct, of.usual_vram_pct], pct),
        ("Memory taken as it began", [of.vram_taken_mib, None], |mib| whole(mib) + " MiB"),
        ("The GPU's error, as an XID", [of.xid, None], whole),
    ];
    let row = |(name, [then, usually], words): Row| {
        Some(vec![name.into(), words(then?), or_dash(usually.map(words))])
    };
    Table::new(&["In the typical one", "Then", "Usually"], 1, all.into_iter().filter_map(row))
}
