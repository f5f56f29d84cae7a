//! dcgm-exporter's counters file.

/// Each field with its type and help, which may hold no comma.
const FIELDS: [(&str, &str, &str); 17] = [
    ("DEV_GPU_UTIL", "gauge", "Time in which a kernel ran (%)"),
    ("DEV_MEM_COPY_UTIL", "gauge", "Time in which memory was read or written (%)"),
    ("DEV_FB_USED", "gauge", "Memory in use (MiB)"),
    ("DEV_FB_FREE", "gauge", "Free memory (MiB)"),
    ("DEV_FB_TOTAL", "gauge", "All memory (MiB)"),
    ("DEV_GPU_TEMP", "gauge", "Temperature (C)"),
    ("DEV_SLOWDOWN_TEMP", "gauge", "Temperature at which the board slows down (C)"),
    ("DEV_POWER_USAGE", "gauge", "Power drawn (W)"),
    ("DEV_POWER_MGMT_LIMIT", "gauge", "Power limit (W)"),
    ("DEV_SM_CLOCK", "gauge", "Clock (MHz)"),
    ("DEV_MAX_SM_CLOCK", "gauge", "Highest clock (MHz)"),
    ("DEV_CLOCKS_EVENT_REASONS", "gauge", "Why the clock is throttled (bits)"),
    ("DEV_THERMAL_VIOLATION", "counter", "Time throttled for heat (ns)"),
    ("DEV_POWER_VIOLATION", "counter", "Time throttled for power (ns)"),
    ("DEV_XID_ERRORS", "gauge", "Code of the last XID error"),
    (
        "PROF_GR_ENGINE_ACTIVE",
        "gauge",
        "Time in which the engine was active (0 to 1). MIG slices have no other",
    ),
    ("PROF_SM_OCCUPANCY", "gauge", "Resident warps (0 to 1)"),
];

/// The file for an exporter's version or image tag, such as `3.3.5` or `4.4.2-4.7.1`.
pub fn dcgm_counters(version: &str, interval_ms: i64) -> Result<String, String> {
    let major = version
        .trim_start_matches('v')
        .split(['.', '-'])
        .next()
        .and_then(|major| major.parse::<u32>().ok());
    let major = major.filter(|&major| major >= 3).ok_or(
        "the exporter's version is its image's tag, such as 3.3.5 or 4.4.2-4.7.1, and 3 or later",
    )?;
    let mut text = format!(
        "# The counters that gpublame uses, for dcgm-exporter {major}.x. They replace its default list.\n\
         # Save this as gpublame.csv and start it with the line below. -k adds the pods, so leave it out outside Kubernetes.\n\
         #   dcgm-exporter -f gpublame.csv -c {interval_ms} -k\n\
         # On time-sliced GPUs it names one pod of each, unless its version has --kubernetes-virtual-gpus and gets it.\n\
         # Scrape it every {interval_ms} ms too. Faster scrapes only repeat its values.\n"
    );
    for (field, kind, help) in FIELDS {
        // The exporter refuses unknown fields, and this field's name differs between versions.
        let field =
            if major == 3 { field.replace("CLOCKS_EVENT", "CLOCK_THROTTLE") } else { field.into() };
        text += &format!("DCGM_FI_{field}, {kind}, {help}\n");
    }
    Ok(text)
}
