//! A metric's name and labels, from OTLP or Prometheus, as one field of one GPU.

use gpublame_telemetry::conventions::canonical_uuid;
use gpublame_telemetry::filter::MAX_NAME;
use gpublame_telemetry::text::clip;
use gpublame_telemetry::{Field, GpuId, Process, dcgm};

use super::metric_names;
use crate::rows::Gpu;
use crate::{Options, Rows};

pub const UNNAMED: &str = "no UUID and no host to name its GPU (`import` takes --host)";
pub const MERGED: &str = "labels that would make one GPU of several (keep the UUID label)";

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
        if self.raw("exported_pod").is_some() {
            return self.first(&["exported_pod"]);
        }
        let in_exporter = self.first(&["container"]).is_some_and(is_exporter);
        let labelled = self.first(&["pod_name", "pod"]).filter(|_| !in_exporter);
        // A resource's pod is whichever collected the point, which need not hold the GPU.
        labelled
            .or(Labels { resource: &[], ..self }.first(&["k8s.pod.name"]))
            .filter(|name| !is_exporter(name))
    }

    /// The host that the labels name. Without `NODE_NAME`, dcgm-exporter gives its own pod or
    /// container as the host, and then a label that Prometheus added may know the node.
    fn host(self) -> Option<&'a str> {
        let node = self.first(&["k8s.node.name", "node", "kubernetes_node", "k8s_node_name"]);
        let Some(own) = self.first(&["Hostname", "hostname"]) else {
            return self.first(&["k8s.node.name", "host.name", "host"]).or(node);
        };
        let is_pod = is_exporter(own) || is_generated(own) || self.first(&["pod"]) == Some(own);
        node.filter(|_| is_pod).or(Some(own))
    }

    fn number(self, keys: &[&str]) -> Option<u32> {
        self.first(keys)?.parse().ok()
    }
}

fn is_exporter(name: &str) -> bool {
    name.contains("dcgm-exporter") || name.contains("dcgm_exporter")
}

/// Whether a name is one that Kubernetes makes for a DaemonSet's pod, or Docker for a container.
fn is_generated(name: &str) -> bool {
    let is_made_of = |text: &str, length: usize, alphabet: &str| {
        text.len() == length && text.chars().all(|c| alphabet.contains(c))
    };
    let ending = name.rsplit_once('-').map_or("", |(_, ending)| ending);
    is_made_of(ending, 5, "bcdfghjklmnpqrstvwxz2456789") || is_made_of(name, 12, "0123456789abcdef")
}

/// One field of one GPU.
pub struct Series {
    pub gpu: Gpu,
    pub field: Field,
    /// A value times this factor is in the field's unit.
    pub factor: f64,
    meaning: Meaning,
    /// For a GPU with no UUID, the labels that tell it from another with the same host and index.
    origin: Option<String>,
}

/// What a value of a series is.
enum Meaning {
    Reading,
    /// A reading under the name [`dcgm::UTIL_RATIO`], which has had two units.
    UtilRatio,
    /// The number of recent readings that had this throttle bit.
    ClockEvents(u32),
    /// The memory of one process.
    Process(Process),
    /// Nothing: the labels give the GPU's index and kind.
    Description,
}

pub fn is_gpu_metric(name: &str) -> bool {
    metric_names::PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

fn meaning(name: &str, labels: Labels) -> Option<(Meaning, Field, f64)> {
    let process = |factor| {
        let program = labels.first(&["process.executable.name", "process_name"]);
        // Only the program's name is kept, since arguments may hold secrets and paths people's names.
        let name =
            program.and_then(|line| line.split_whitespace().next()?.rsplit(['/', '\\']).next());
        let (pid, name) = (labels.number(&["process.pid", "pid"])?, name.map(String::from));
        Some((Meaning::Process(Process { pid, name, vram_used_mib: 0.0 }), Field::VramUsed, factor))
    };
    match name {
        Process::METRIC => process(1.0),
        metric_names::SMI_PROCESS => process(metric_names::FROM_BYTES),
        metric_names::SMI_INFO => Some((Meaning::Description, Field::Util, 1.0)),
        _ if name.eq_ignore_ascii_case(dcgm::CLOCK_EVENTS) => {
            let window = labels.first(&["window_size_in_ms"])?;
            let event = labels.first(&["clock_event"]);
            let known = dcgm::CLOCK_EVENT_BITS.iter().find(|(name, _)| Some(*name) == event);
            let meaning = Meaning::ClockEvents(known.map_or(0, |&(_, bit)| bit));
            let is_recent = window.len() <= dcgm::CLOCK_EVENTS_WINDOW_DIGITS;
            is_recent.then_some((meaning, Field::ThrottleReasons, 1.0))
        }
        _ => {
            let (field, factor) = metric_names::field(name, |key| labels.first(&[key]))?;
            // The shares of a time-sliced pod's processes are summed, and may pass 1.
            let has_two_units = name == dcgm::UTIL_RATIO && labels.first(&["vgpu"]).is_none();
            Some((if has_two_units { Meaning::UtilRatio } else { Meaning::Reading }, field, factor))
        }
    }
}

/// Interprets a series. It is None if no stored field matches, and an error if its points must be rejected.
pub fn resolve(
    name: &str,
    labels: Labels,
    options: &Options,
) -> Result<Option<Series>, &'static str> {
    let Some((meaning, field, factor)) = meaning(name, labels) else { return Ok(None) };
    // `hw.id` need only be unique on its host, so it may be a plain index. A sensor has its own.
    let is_sensor = name == "hw.temperature" && labels.first(&["hw.type"]) != Some("gpu");
    let hardware_id = labels.first(&[if is_sensor { "hw.parent" } else { "hw.id" }]);
    let hardware_index = hardware_id.and_then(|id| {
        id.to_lowercase().trim_start_matches(['g', 'p', 'u', '-', '_']).parse().ok()
    });
    let uuid = labels
        .first(&["UUID", "uuid", "gpu.uuid", "gpu_uuid"])
        .or(hardware_id.filter(|_| hardware_index.is_none()));
    let indexes = ["gpu", "gpu.index", "gpu_index", "gpu.number", "gpu_number", "index"];
    let id = GpuId {
        uuid: uuid.map(canonical_uuid),
        host: labels.host().or(options.host.as_deref()).map(String::from),
        index: labels.number(&indexes).or(hardware_index),
        mig: labels.number(&["GPU_I_ID", "gpu_i_id"]),
    };
    if id.uuid.is_none() && id.host.is_none() {
        return Err(UNNAMED);
    }
    let origin = id.uuid.is_none().then(|| {
        let target = labels.first(&["instance"]).filter(|_| labels.host().is_none());
        let device =
            ["gpu", "device", "pci_bus_id", "minor_number"].map(|key| labels.first(&[key]));
        format!("{target:?}{device:?}")
    });
    let card = match meaning {
        Meaning::Description => labels.first(&["name"]),
        _ if is_sensor => None,
        _ => labels.first(&CARD_KEYS),
    };
    // A slice is slower than its board, so it is a kind of card of its own.
    let card = card.map(|card| {
        let profile = labels.first(&["GPU_I_PROFILE", "gpu_i_profile"]);
        profile.map_or(card.into(), |mig| format!("{card} {mig}"))
    });
    // nvidia_gpu_exporter knows no workload, so a pod among its labels is its own.
    let pod = labels.pod().filter(|_| !name.starts_with(metric_names::SMI_PREFIX));
    let gpu = Gpu { id, card, pod: pod.map(String::from) };
    Ok(Some(Series { gpu, field, factor, meaning, origin }))
}

const CARD_KEYS: [&str; 7] =
    ["modelName", "modelname", "gpu.model", "gpu.name", "hw.model", "hw.name", "model"];

impl Series {
    /// Whether its values are readings of the whole GPU.
    pub fn is_reading(&self) -> bool {
        !matches!(self.meaning, Meaning::Process(_) | Meaning::Description)
    }

    pub fn add(&self, time_ns: i64, value: Option<f64>, rows: &mut Rows) {
        /// DCGM's blanks for 32-bit and floating-point fields are within the range of a counter.
        const BLANKS: [f64; 2] = [2_147_483_632.0, 140_737_488_355_328.0];
        let Some(value) = value else { return rows.reject_point("no value") };
        if let Some(origin) = &self.origin
            && !rows.gpus.is_first_origin(&self.gpu.id, self.field, origin)
        {
            return rows.reject_point(MERGED);
        }
        let is_blank = BLANKS.iter().any(|blank| (0.0..=3.0).contains(&(value - blank)));
        let reading = match &self.meaning {
            Meaning::Description => return rows.gpus.describe(&self.gpu),
            Meaning::Process(process) => {
                let process = Process { vram_used_mib: value * self.factor, ..process.clone() };
                return rows.process(&self.gpu, time_ns, process);
            }
            _ if is_blank => f64::NAN,
            Meaning::ClockEvents(bit) => {
                return rows.throttle_bit(&self.gpu, time_ns, if value > 0.0 { *bit } else { 0 });
            }
            Meaning::UtilRatio if rows.gpus.is_in_percent(&self.gpu.id, value) => value,
            _ => convert(value, self.factor),
        };
        rows.reading(&self.gpu, time_ns, self.field, reading);
    }
}

/// Changes a value's unit, so that a ratio of 0.07 is 7 percent and not 7.000000000000001.
fn convert(value: f64, factor: f64) -> f64 {
    if factor > 1.0 { (value * factor * 1e9).round() / 1e9 } else { value / factor.recip().round() }
}
