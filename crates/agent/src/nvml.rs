//! NVML's readings as samples. Each reading may fail by itself, and is then missing.

use std::path::Path;

use gpublame_telemetry::time::SECOND;
use gpublame_telemetry::{Field, GpuId, GpuSample, Process};
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{
    Clock, PerformancePolicy, TemperatureSensor, TemperatureThreshold,
};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};

use crate::Error;

const LIBRARY: &str = "libnvidia-ml.so.1";
const MIB: f64 = 1024.0 * 1024.0;
/// The most events of one GPU that are read for one sample.
const MAX_EVENTS: usize = 16;
/// The XID of a GPU that has fallen off the bus, which is what NVML means by a lost one.
const FALLEN_OFF: f64 = 79.0;

/// The loaded library.
pub struct Driver(Nvml);

impl Driver {
    /// Loads the driver's library, or another in its place.
    pub fn load(library: Option<&Path>) -> Result<Driver, Error> {
        let library = library.unwrap_or(Path::new(LIBRARY));
        // A bare name would be searched for among the system's libraries.
        let path = std::path::absolute(library)
            .ok()
            .filter(|path| path.is_file())
            .unwrap_or(library.into());
        match Nvml::builder().lib_path(path.as_os_str()).init() {
            Err(NvmlError::LibloadingError(_)) => {
                Err(Error::NoDriver(library.display().to_string()))
            }
            loaded => Ok(Driver(loaded?)),
        }
    }
}

struct Card<'a> {
    device: Device<'a>,
    /// The GPU's identity, and the readings that never change.
    constant: GpuSample,
    events: Option<EventSet<'a>>,
    /// The last code, which stays as it does in DCGM.
    xid: Option<f64>,
}

/// The GPUs of this host.
pub struct Sampler<'a> {
    nvml: &'a Nvml,
    host: String,
    /// For each GPU index: the card once it has been opened, and its last error.
    cards: Vec<(Option<Card<'a>>, Option<String>)>,
}

impl<'a> Sampler<'a> {
    /// Counts the host's GPUs.
    pub fn new(driver: &'a Driver, host: &str) -> Result<Sampler<'a>, Error> {
        Ok(Sampler {
            nvml: &driver.0,
            host: host.into(),
            cards: (0..driver.0.device_count()?).map(|_| (None, None)).collect(),
        })
    }

    /// The number of GPUs.
    pub fn count(&self) -> usize {
        self.cards.len()
    }

    /// Samples each GPU that answers. `warn` is called once when a GPU stops answering or comes back.
    pub fn sample(&mut self, time_ns: i64, mut warn: impl FnMut(String)) -> Vec<GpuSample> {
        let mut samples = Vec::new();
        for (index, (slot, known)) in (0..).zip(&mut self.cards) {
            let card = slot.take().map_or_else(|| Card::open(self.nvml, &self.host, index), Ok);
            let read = card.and_then(|card| slot.insert(card).read(self.nvml, time_ns));
            let problem = read.as_ref().err().map(ToString::to_string);
            match (read, slot) {
                (Ok(sample), _) => samples.push(sample),
                // A failing GPU gives only its XID, once, so that the XID alert fires first and the staleness alert later.
                (Err(error), Some(card)) => {
                    let is_lost = matches!(error, NvmlError::GpuLost) && known.is_none();
                    let code = card.new_xid();
                    if let Some(code) = is_lost.then_some(FALLEN_OFF).or(code) {
                        let mut sample = GpuSample::new(time_ns, card.constant.id.clone());
                        sample.record(Field::Xid, code);
                        samples.push(sample);
                    }
                }
                _ => {}
            }
            if std::mem::replace(known, problem) != *known {
                warn(known.as_ref().map_or(format!("GPU {index} answers again."), |problem| {
                    format!("GPU {index} cannot be read: {problem}.")
                }));
            }
        }
        samples
    }
}

fn record(sample: &mut GpuSample, field: Field, value: Result<impl Into<f64>, NvmlError>) {
    if let Ok(value) = value {
        sample.record(field, value.into());
    }
}

/// Whether an error is one of a healthy GPU, which lacks a reading or keeps it from this process.
fn is_routine(error: &NvmlError) -> bool {
    use NvmlError::*;
    matches!(error, NotSupported | NoPermission | FailedToLoadSymbol(_) | FunctionNotFound)
}

impl<'a> Card<'a> {
    fn open(nvml: &'a Nvml, host: &str, index: u32) -> Result<Card<'a>, NvmlError> {
        let device = nvml.device_by_index(index)?;
        let uuid = match device.uuid() {
            Err(error) if !is_routine(&error) => return Err(error),
            uuid => uuid.ok(),
        };
        let mut constant = GpuSample::new(
            0,
            GpuId { uuid, host: Some(host.into()), index: Some(index), mig: None },
        );
        constant.card = device.name().ok();
        record(&mut constant, Field::MaxSmClock, device.max_clock_info(Clock::SM));
        record(
            &mut constant,
            Field::SlowdownTemp,
            device.temperature_threshold(TemperatureThreshold::Slowdown),
        );
        let events = nvml
            .create_event_set()
            .ok()
            .and_then(|set| device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok());
        Ok(Card { device, constant, xid: events.as_ref().map(|_| 0.0), events })
    }

    /// Takes the errors that the GPU has reported since the last call, and gives the last one's code.
    fn new_xid(&mut self) -> Option<f64> {
        let set = self.events.as_ref()?;
        let events = std::iter::from_fn(|| set.wait(0).ok()).take(MAX_EVENTS);
        let codes = events.filter_map(|event| match event.event_data {
            Some(XidError::Value(code)) => Some(code as f64),
            _ => None,
        });
        codes.last().inspect(|&code| self.xid = Some(code))
    }

    /// Reads the GPU. It has failed when its sensors give errors and nothing else: the driver may go on
    /// giving the memory and the limits of a GPU that does no more work.
    fn read(&mut self, nvml: &Nvml, time_ns: i64) -> Result<GpuSample, NvmlError> {
        let (device, mut sample) = (&self.device, self.constant.clone());
        sample.time_ns = time_ns;
        let watts = |milliwatts: u32| f64::from(milliwatts) / 1e3;
        let rates = device.utilization_rates();
        if let Ok(rates) = &rates {
            sample.record(Field::MemCopyUtil, rates.memory.into());
        }
        let sensors = [
            (Field::Util, rates.map(|rates| f64::from(rates.gpu))),
            (Field::Temp, device.temperature(TemperatureSensor::Gpu).map(f64::from)),
            (Field::Power, device.power_usage().map(watts)),
            (Field::SmClock, device.clock_info(Clock::SM).map(f64::from)),
        ];
        let is_silent = sensors.iter().all(|(_, reading)| reading.is_err());
        for (field, reading) in sensors {
            match reading {
                Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => return Err(error),
                Err(error) if is_silent && !is_routine(&error) => return Err(error),
                reading => record(&mut sample, field, reading),
            }
        }
        if let Ok(memory) = device.memory_info() {
            let fields = [
                (Field::VramUsed, memory.used),
                (Field::VramFree, memory.free),
                (Field::VramReserved, memory.reserved),
                (Field::VramTotal, memory.total),
            ];
            fields
                .into_iter()
                .for_each(|(field, bytes)| record(&mut sample, field, Ok(bytes as f64 / MIB)));
        }
        let seconds = |policy| {
            device
                .violation_status(policy)
                .map(|status| status.violation_time as f64 / SECOND as f64)
        };
        record(&mut sample, Field::PowerLimit, device.enforced_power_limit().map(watts));
        record(
            &mut sample,
            Field::ThrottleReasons,
            device.current_throttle_reasons().map(|reasons| reasons.bits() as f64),
        );
        record(&mut sample, Field::ThermalViolation, seconds(PerformancePolicy::Thermal));
        record(&mut sample, Field::PowerViolation, seconds(PerformancePolicy::Power));
        for process in device.running_compute_processes().unwrap_or_default() {
            let UsedGpuMemory::Used(bytes) = process.used_gpu_memory else { continue };
            // Only the program's name is kept, since arguments may hold secrets and paths people's names.
            let program =
                |line: String| Some(line.split_whitespace().next()?.rsplit('/').next()?.to_owned());
            sample.add_process(Process {
                pid: process.pid,
                name: nvml.sys_process_name(process.pid, 256).ok().and_then(program),
                vram_used_mib: bytes as f64 / MIB,
            });
        }
        self.new_xid();
        record(&mut sample, Field::Xid, self.xid.ok_or(NvmlError::NotSupported));
        Ok(sample)
    }
}
