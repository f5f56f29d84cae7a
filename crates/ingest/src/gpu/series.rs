//! A metric's name and labels, from OTLP or Prometheus, as one field of one GPU.

use gpublame_telemetry::conventions::canonical_uuid;
use gpublame_telemetry::filter::MAX_NAME;
use gpublame_telemetry::text::clip;
use gpublame_telemetry::{Field, GpuId, Process};

use super::metric_names;
use crate::rows::Gpu;
use crate::{Options, Rows};

pub const UNNAMED: &str = "no UUID and no host to name its GPU (`import` takes --host)";

/// A point's own labels, with its resource's as a fallback.
#[derive(Clone, Copy)]
pub struct Labels<'a> {
    pub own: &'a [(String, String)],
    pub resource: &'a [(String, String)],
}

impl<'a> Labels<'a> {
    fn raw(self, key: &str) -> Option<&'a str> {
        let found = self.own.iter().chain(self.resource).find(|(name, _)| name == key);
        found.map(|(_, value)| clip(value, MAX_NAME))
    }

    fn first(self, keys: &[&str]) -> Option<&'a str> {
        keys.iter().find_map(|key| self.raw(key).filter(|value| !value.is_empty()))
    }

    /// The workload on the GPU.
    ///
    /// Unless it honours labels, Prometheus moves the workload to `exported_pod` and puts the
    /// exporter's own pod in `pod`. On a GPU that nobody holds, only the exporter's is left.
    fn pod(self) -> Option<&'a str> {
        let is_exporter =
            |name: &&str| name.contains("dcgm-exporter") || name.contains("dcgm_exporter");
        if self.raw("exported_pod").is_some() {
            return self.first(&["exported_pod"]);
        }
        let in_exporter = self.first(&["container"]).is_some_and(|name| is_exporter(&name));
        let labelled = self.first(&["pod_name", "pod"]).filter(|_| !in_exporter);
        // A resource's pod is whichever collected the point, which need not hold the GPU.
        labelled
            .or(Labels { resource: &[], ..self }.first(&["k8s.pod.name"]))
            .filter(|name| !is_exporter(name))
    }

    fn host(self, options: &'a Options) -> Option<&'a str> {
        let stated =
            self.first(&["Hostname", "hostname", "host.name", "k8s.node.name", "host", "node"]);
        stated.or(options.host.as_deref())
    }
}

/// One field of one GPU.
pub struct Series {
    gpu: Gpu,
    field: Field,
    factor: f64,
    /// The process whose memory it is, if it is not the whole GPU's.
    process: Option<Process>,
}

pub fn is_gpu_metric(name: &str) -> bool {
    metric_names::PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Interprets a series. It is None if no stored field matches, and an error if its points must be rejected.
pub fn resolve(
    name: &str,
    labels: Labels,
    options: &Options,
) -> Result<Option<Series>, &'static str> {
    let number = |keys| labels.first(keys).and_then(|text| text.parse().ok());
    let process = (name == Process::METRIC).then(|| number(&["process.pid"])).flatten();
    let process = process.map(|pid| Process {
        pid,
        name: labels.first(&["process.executable.name"]).map(String::from),
        vram_used_mib: 0.0,
    });
    let known = process
        .as_ref()
        .map(|_| (Field::VramUsed, 1.0))
        .or_else(|| metric_names::field(name, |key| labels.first(&[key])));
    let Some((field, factor)) = known else { return Ok(None) };
    // `hw.id` need only be unique on its host, so it may be a plain index.
    let hardware_id = labels.first(&["hw.id"]);
    let hardware_index = hardware_id.and_then(|id| {
        id.to_lowercase().trim_start_matches(['g', 'p', 'u', '-', '_']).parse().ok()
    });
    let uuid = labels
        .first(&["UUID", "uuid", "gpu.uuid"])
        .or(hardware_id.filter(|_| hardware_index.is_none()));
    let id = GpuId {
        uuid: uuid.map(canonical_uuid),
        host: labels.host(options).map(String::from),
        index: number(&["gpu", "gpu.index", "gpu.number", "gpu_number"]).or(hardware_index),
        mig: number(&["GPU_I_ID"]),
    };
    if id.uuid.is_none() && id.host.is_none() {
        return Err(UNNAMED);
    }
    let card =
        labels.first(&["modelName", "gpu.model", "gpu.name", "hw.model", "hw.name", "model"]);
    // A slice is slower than its board, so it is a kind of card of its own.
    let card = card.map(|card| {
        labels.first(&["GPU_I_PROFILE"]).map_or(card.into(), |mig| format!("{card} {mig}"))
    });
    Ok(Some(Series {
        gpu: Gpu { id, card, pod: labels.pod().map(String::from) },
        field,
        factor,
        process,
    }))
}

impl Series {
    pub fn add(&self, time_ns: i64, value: Option<f64>, rows: &mut Rows) {
        /// DCGM's blanks for 32-bit and floating-point fields are within the range of a counter.
        const BLANKS: [f64; 2] = [2_147_483_632.0, 140_737_488_355_328.0];
        let Some(value) = value else { return rows.reject_point("no value") };
        if let Some(process) = &self.process {
            return rows.process(
                &self.gpu,
                time_ns,
                Process { vram_used_mib: value, ..process.clone() },
            );
        }
        let blank = BLANKS.iter().any(|blank| (0.0..=3.0).contains(&(value - blank)));
        rows.reading(
            &self.gpu,
            time_ns,
            self.field,
            if blank { f64::NAN } else { value * self.factor },
        );
    }
}
