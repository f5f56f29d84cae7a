//! Why a stage was slow: a cause, and within it a reason.

use serde::{Deserialize, Serialize};

macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident $text:literal $title:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum $name { $(#[doc = $title] $(#[$each])* #[serde(rename = $text)] $variant,)* }

        impl $name {
            /// Every one of them.
            pub const ALL: &[$name] = &[$($name::$variant,)*];

            /// The name that scripts see.
            pub fn name(self) -> &'static str {
                match self { $($name::$variant => $text,)* }
            }

            /// The name that people see.
            pub fn title(self) -> &'static str {
                match self { $($name::$variant => $title,)* }
            }
        }
    };
}

named! {
    /// The first thing that changed. A queue, a warm card or a lower clock is usually a consequence.
    Cause {
        ThermalThrottle "thermal_throttle" "throttled for heat",
        PowerCap "power_cap" "throttled for power",
        VramPressure "vram_pressure" "out of memory",
        NoisyNeighbour "noisy_neighbour" "shared with untraced work",
        Saturation "saturation" "more calls than capacity",
        SlowerVersion "slower_version" "slower version",
        ColdStart "cold_start" "cold start",
        NotGpu "not_gpu" "not the GPU",
        Unknown "unknown" "unknown",
        LowClock "low_clock" "low clock",
        GpuFault "gpu_fault" "GPU failed",
        HeavierInputs "heavier_inputs" "heavier inputs",
    }
}

named! {
    /// What happened, within a [`Cause`].
    Reason {
        Heat "heat" "was throttled for heat",
        PowerLimit "power_limit" "was throttled by its power limit",
        PowerBrake "power_brake" "was slowed by its power brake",
        ClocksSet "clocks_set" "had its clocks set by hand",
        IdleClocks "idle_clocks" "lowered its clock between sparse calls",
        MemoryFull "memory_full" "was out of memory",
        OtherProcess "other_process" "was shared with untraced work",
        Xid "xid" "failed",
        Surge "surge" "had a surge of traffic",
        ReplicaLost "replica_lost" "had lost replicas",
        Imbalance "imbalance" "had its calls piled on one replica",
        RetryStorm "retry_storm" "was swamped by retries",
        MoreCalls "more_calls" "got more calls from each verification",
        SharedGpu "shared_gpu" "lost its GPU to another model",
        Undersized "undersized" "had too few replicas for its everyday load",
        Inputs "inputs" "got heavier inputs",
        Release "release" "ran a slower version",
        WarmUp "warm_up" "was warming up a new replica",
        Dependency "dependency" "was slow",
        HostWork "host_work" "was slow in its host work",
        CpuFallback "cpu_fallback" "ran on the CPU",
        Pause "pause" "stood still",
        Network "network" "was slow to reach",
        BatchWait "batch_wait" "waited for batches that did not fill",
        Caller "caller" "was slow in its own work",
        Upload "upload" "was slow to come from the client",
    }
}

impl Reason {
    /// The cause that it belongs to.
    pub fn cause(self) -> Cause {
        use Reason::*;
        match self {
            Heat => Cause::ThermalThrottle,
            PowerLimit | PowerBrake => Cause::PowerCap,
            ClocksSet | IdleClocks => Cause::LowClock,
            MemoryFull => Cause::VramPressure,
            OtherProcess => Cause::NoisyNeighbour,
            Xid => Cause::GpuFault,
            Surge | ReplicaLost | Imbalance | RetryStorm | MoreCalls | SharedGpu | Undersized => {
                Cause::Saturation
            }
            Inputs => Cause::HeavierInputs,
            Release => Cause::SlowerVersion,
            WarmUp => Cause::ColdStart,
            Dependency | HostWork | CpuFallback | Pause | Network | BatchWait | Caller | Upload => {
                Cause::NotGpu
            }
        }
    }

    /// Whether it happens to one replica, and not to a GPU, a whole model or a service.
    pub fn is_of_a_replica(self) -> bool {
        use Reason::*;
        matches!(self, WarmUp | HostWork | CpuFallback | Pause | Network)
    }
}

impl Cause {
    /// Whether the fault lay in a GPU itself.
    pub fn is_gpu_fault(self) -> bool {
        self.is_reported_by_the_gpu() || self == Cause::NoisyNeighbour
    }

    /// Whether a GPU's own samples state it, so that few calls are enough to show it.
    pub(crate) fn is_reported_by_the_gpu(self) -> bool {
        use Cause::*;
        match self {
            ThermalThrottle | PowerCap | VramPressure | LowClock | GpuFault => true,
            NoisyNeighbour | Saturation | SlowerVersion | ColdStart | NotGpu | Unknown
            | HeavierInputs => false,
        }
    }
}
