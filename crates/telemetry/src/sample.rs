//! A GPU sample: one wide row in which every field may be missing. Missing is never 0.

use serde::{Deserialize, Serialize};

macro_rules! fields {
    ($($(#[$doc:meta])* $variant:ident $column:literal $low:literal..=$high:literal,)*) => {
        /// A reading that a sample may hold.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Field { $(#[doc = concat!("The column `", $column, "`.")] $(#[$doc])* $variant,)* }

        impl Field {
            /// Every field, in the order of the store's columns.
            pub const ALL: [Field; [$($column),*].len()] = [$(Field::$variant),*];

            /// The column's name, which carries its unit.
            pub fn column(self) -> &'static str {
                match self { $(Field::$variant => $column,)* }
            }

            /// Whether a GPU can really report this. The ranges shut out DCGM's blank markers
            /// and the corrupt readings that drivers sometimes give.
            #[inline]
            pub fn allows(self, value: f64) -> bool {
                const BOUNDS: [(f64, f64); Field::ALL.len()] = [$(($low, $high)),*];
                let (low, high) = BOUNDS[self as usize];
                (low..=high).contains(&value)
            }
        }
    };
}

fields! {
    Util "util_pct" 0.0..=100.0,
    /// It stands in for utilisation on MIG slices, which report none.
    EngineActive "engine_active_pct" 0.0..=100.0,
    MemCopyUtil "mem_copy_util_pct" 0.0..=100.0,
    SmOccupancy "sm_occupancy_pct" 0.0..=100.0,
    VramUsed "vram_used_mib" 0.0..=4e6,
    VramFree "vram_free_mib" 0.0..=4e6,
    VramReserved "vram_reserved_mib" 0.0..=4e6,
    VramTotal "vram_total_mib" 1.0..=4e6,
    /// A sensor that is absent reads 0.
    Temp "temp_c" 1.0..=150.0,
    SlowdownTemp "slowdown_temp_c" 40.0..=150.0,
    Power "power_w" 0.1..=5000.0,
    PowerLimit "power_limit_w" 1.0..=5000.0,
    SmClock "sm_clock_mhz" 1.0..=10_000.0,
    MaxSmClock "max_sm_clock_mhz" 1.0..=10_000.0,
    /// The bits are in [`crate::throttle`].
    ThrottleReasons "throttle_reasons" 0.0..=65_535.0,
    /// A counter of the seconds for which the GPU was throttled for heat.
    ThermalViolation "thermal_violation_s" 0.0..=1e9,
    /// A counter of the seconds for which the GPU was throttled for power.
    PowerViolation "power_violation_s" 0.0..=1e9,
    /// The last error's code, which stays after the GPU has recovered.
    Xid "xid" 0.0..=1000.0,
    /// What a worker's allocator holds. Only the worker can report it.
    AllocatorReserved "allocator_reserved_mib" 0.0..=4e6,
    /// The part of the allocator's memory that is free, but too fragmented to be given back.
    AllocatorFragmented "allocator_fragmented_mib" 0.0..=4e6,
}

impl Field {
    /// The name of the agent's metric for a field is this prefix followed by the field's column.
    pub const METRIC_PREFIX: &str = "gpublame.gpu.";

    /// Whether the column holds integers.
    pub fn is_integer(self) -> bool {
        matches!(self, Field::ThrottleReasons | Field::Xid)
    }
}

/// The readings of one GPU at one moment.
pub trait Values {
    /// A reading as it was reported.
    fn stated(&self, field: Field) -> Option<f64>;

    /// A reading as reported, or else derived from others: free memory from total and used, for example.
    #[inline]
    fn get(&self, field: Field) -> Option<f64> {
        self.stated(field).or_else(|| {
            let taken = || {
                Some(
                    self.stated(Field::VramUsed)? + self.stated(Field::VramReserved).unwrap_or(0.0),
                )
            };
            match field {
                Field::Util => self.stated(Field::EngineActive),
                Field::VramTotal => Some(taken()? + self.stated(Field::VramFree)?),
                Field::VramFree => Some((self.stated(Field::VramTotal)? - taken()?).max(0.0)),
                _ => None,
            }
        })
    }

    /// Utilisation, from 0 to 1.
    fn busy(&self) -> Option<f64> {
        self.get(Field::Util).map(|pct| pct / 100.0)
    }

    /// The memory that workloads can use: all but the driver's share.
    fn usable_mib(&self) -> Option<f64> {
        Some(self.get(Field::VramUsed)? + self.get(Field::VramFree)?).filter(|&mib| mib > 0.0)
    }

    /// Memory utilisation: the share of the usable memory that is in use, from 0 to 1.
    fn fullness(&self) -> Option<f64> {
        Some(self.get(Field::VramUsed)? / self.usable_mib()?)
    }

    /// Whether any of these [`crate::throttle`] bits is set.
    fn has_reason(&self, bits: u32) -> Option<bool> {
        self.get(Field::ThrottleReasons).map(|reasons| reasons as u32 & bits != 0)
    }
}

/// A process that holds memory on a GPU.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Process {
    pub pid: u32,
    /// Its program, without the folder or the arguments.
    pub name: Option<String>,
    pub vram_used_mib: f64,
}

impl Process {
    /// The agent's metric for a process's memory.
    pub const METRIC: &str = "gpublame.gpu.process.vram_used_mib";
}

/// What a source says about which GPU it read.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct GpuId {
    pub uuid: Option<String>,
    pub host: Option<String>,
    pub index: Option<u32>,
    /// The GPU instance of a MIG slice.
    pub mig: Option<u32>,
}

impl GpuId {
    /// The UUID, else `host/index`; a MIG slice adds `/mig-N`. None with neither UUID nor host.
    pub fn name(&self) -> Option<String> {
        let board = match (&self.uuid, &self.host) {
            (Some(uuid), _) => uuid.clone(),
            (None, Some(host)) => format!("{host}/{}", self.index.unwrap_or(0)),
            (None, None) => return None,
        };
        Some(match self.mig {
            Some(slice) => format!("{board}/mig-{slice}"),
            None => board,
        })
    }

    /// Where the GPU sits: its host, its index and its MIG slice.
    pub fn slot(&self) -> (Option<&str>, Option<u32>, Option<u32>) {
        (self.host.as_deref(), self.index, self.mig)
    }

    /// The name of this GPU among all known sources, for both queries and live alerts. A source with
    /// no UUID takes the UUID that the others give for its host and index, if they give exactly one.
    pub fn name_among<'a>(&self, all: impl IntoIterator<Item = &'a GpuId>) -> Option<String> {
        let is_same_slot = |other: &&GpuId| other.slot() == self.slot();
        let candidates = all.into_iter().take_while(|_| self.uuid.is_none());
        let mut twins = candidates.filter(is_same_slot).filter(|twin| twin.uuid.is_some());
        let only = twins.next().filter(|first| twins.all(|twin| twin.uuid == first.uuid));
        only.unwrap_or(self).name()
    }
}

/// What one source read from one GPU at one moment.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct GpuSample {
    /// Nanoseconds since 1970, UTC.
    pub time_ns: i64,
    /// The GPU.
    pub id: GpuId,
    /// The kind of card, such as `NVIDIA A10`.
    pub card: Option<String>,
    /// The workloads that hold the GPU, sorted.
    pub pods: Vec<String>,
    /// Memory by process, sorted by pid, where the source knows it.
    pub processes: Vec<Process>,
    /// A bit for each [`Field`] that had an impossible value.
    pub rejected: u32,
    values: [Option<f64>; Field::ALL.len()],
}

impl Values for GpuSample {
    #[inline]
    fn stated(&self, field: Field) -> Option<f64> {
        self.values[field as usize]
    }
}

impl GpuSample {
    /// A sample with no reading yet.
    pub fn new(time_ns: i64, id: GpuId) -> Self {
        GpuSample { time_ns, id, ..Default::default() }
    }

    /// Moves it to another time, with no reading yet.
    pub(crate) fn clear(&mut self, time_ns: i64) {
        (self.time_ns, self.rejected, self.values) = (time_ns, 0, Default::default());
    }

    /// Records a reading. It returns false, and flags the field, if the value is impossible.
    ///
    /// Of two readings the larger stays. That is the same in any order, counts the copies made for
    /// time-sliced pods once, and lets a device's row win over the rows of its pods.
    #[inline]
    pub fn record(&mut self, field: Field, value: f64) -> bool {
        if !field.allows(value) {
            self.rejected |= 1 << field as u32;
            return false;
        }
        let slot = &mut self.values[field as usize];
        *slot = Some(slot.map_or(value, |old| old.max(value)));
        true
    }

    /// Records a process, unless it is known already or the sample has 256.
    pub fn add_process(&mut self, process: Process) {
        if let Err(at) = self.processes.binary_search_by_key(&process.pid, |known| known.pid)
            && self.processes.len() < 256
        {
            self.processes.insert(at, process);
        }
    }

    /// Notes that a pod holds the GPU.
    pub fn add_pod(&mut self, pod: &str) {
        if let Err(at) = self.pods.binary_search_by(|held| held.as_str().cmp(pod)) {
            self.pods.insert(at, pod.to_owned());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_impossible_value_is_missing_and_counted_never_clamped() {
        for value in [808_334_905.0, 9_223_372_036_854_775_794.0, -1.0, f64::NAN] {
            let mut sample = GpuSample::default();
            assert!(!sample.record(Field::Util, value));
            assert_eq!((sample.get(Field::Util), sample.rejected), (None, 1));
        }
    }

    #[test]
    fn a_gpu_is_named_by_uuid_else_by_host_and_index() {
        let by_host = GpuId { host: Some("n1".into()), ..Default::default() };
        assert_eq!(by_host.name().unwrap(), "n1/0");
        let slice = GpuId { uuid: Some("GPU-a".into()), mig: Some(3), ..by_host };
        assert_eq!(slice.name().unwrap(), "GPU-a/mig-3");
        assert_eq!(GpuId::default().name(), None);
    }

    #[test]
    fn a_source_with_no_uuid_takes_the_only_uuid_of_its_slot() {
        let id = |uuid: Option<&str>, index| GpuId {
            uuid: uuid.map(String::from),
            host: Some("n1".into()),
            index: Some(index),
            mig: None,
        };
        let all = [id(Some("a"), 0), id(Some("a"), 0), id(Some("b"), 1), id(Some("c"), 1)];
        let names = [0, 1, 2].map(|index| id(None, index).name_among(&all).unwrap());
        assert_eq!(names, ["a", "n1/1", "n1/2"]);
    }
}
