//! The formats of GPU samples.

pub mod grafana;
pub mod known;
pub mod metric_names;
pub mod prometheus_json;
pub mod prometheus_text;
pub mod series;
pub mod smi;
mod smi_cells;
mod smi_columns;
mod smi_rounds;

const NO_TIME: &str = "its samples carry no time; say when they were taken with --at, such as --at 2026-03-10T09:00:00Z";
const NO_HOST: &str =
    "it names no GPU by UUID or host; say which host it came from with --host NAME";
