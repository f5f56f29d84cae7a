//! The kinds of fault, each with its right answer.

use serde::{Serialize, Serializer};

macro_rules! fault_types {
    ($($(#[$doc:meta])* $variant:ident $name:literal $cause:literal $reason:expr,)*) => {
        /// Something that goes wrong.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]

        pub enum FaultType { $($(#[$doc])* $variant,)* }

        impl FaultType {
            /// Every type.
            pub const ALL: &[FaultType] = &[$(FaultType::$variant,)*];

            /// The name in flags and in JSON.
            pub fn name(self) -> &'static str {
                match self { $(FaultType::$variant => $name,)* }
            }

            /// The cause that a right answer gives.
            pub fn cause(self) -> &'static str {
                match self { $(FaultType::$variant => $cause,)* }
            }

            /// The reason that a right answer gives.
            pub fn reason(self) -> Option<&'static str> {
                match self { $(FaultType::$variant => $reason,)* }
            }
        }
    };
}

fault_types! {
    /// A GPU lowers its clock for heat.
    Heat "heat" "thermal_throttle" Some("heat"),
    /// A bulk job sends a model more calls than it can serve.
    Surge "surge" "saturation" Some("surge"),
    /// A leak fills a GPU's memory.
    FullMemory "full_memory" "vram_pressure" Some("memory_full"),
    /// A stage without a model slows down.
    SlowDependency "slow_dependency" "not_gpu" Some("dependency"),
    /// An untraced process takes turns on a GPU.
    Neighbour "neighbour" "noisy_neighbour" Some("other_process"),
    /// A GPU's power limit is lowered.
    PowerLimit "power_limit" "power_cap" Some("power_limit"),
    /// A replica's work on the host slows down.
    SlowHost "slow_host" "not_gpu" Some("host_work"),
    /// A GPU slows down while its samples are missing.
    Unobserved "unobserved" "unknown" None,
    /// All replicas of a model but a few go away.
    LostReplicas "lost_replicas" "saturation" Some("replica_lost"),
    /// A slower version of a model is rolled out, and back.
    SlowerVersion "slower_version" "slower_version" Some("release"),
    /// A new replica takes calls before it is warm.
    ColdStart "cold_start" "cold_start" Some("warm_up"),
    /// A power supply asks a GPU to slow down.
    PowerBrake "power_brake" "power_cap" Some("power_brake"),
    /// The way to one replica is slow.
    Network "network" "not_gpu" Some("network"),
    /// Somebody sets a GPU's clocks by hand.
    ClocksSet "clocks_set" "low_clock" Some("clocks_set"),
    /// Connections that stay open send one replica far more than its share.
    Sticky "sticky" "saturation" Some("imbalance"),
    /// A server waits for batches that never fill.
    BatchWait "batch_wait" "not_gpu" Some("batch_wait"),
    /// A replica is called so seldom that its GPU sinks to its idle clock.
    IdleClocks "idle_clocks" "low_clock" Some("idle_clocks"),
    /// One client sends far larger inputs.
    HeavyInputs "heavy_inputs" "heavier_inputs" Some("inputs"),
    /// A GPU falls off the bus, and the calls to it hang.
    GpuFault "gpu_fault" "gpu_fault" Some("xid"),
    /// The gateway is slow between its stages.
    SlowGateway "slow_gateway" "not_gpu" Some("caller"),
    /// A replica runs its model on the CPU.
    CpuFallback "cpu_fallback" "not_gpu" Some("cpu_fallback"),
    /// Each verification calls a model several times.
    MoreCalls "more_calls" "saturation" Some("more_calls"),
    /// A replica stands still, again and again.
    Pause "pause" "not_gpu" Some("pause"),
    /// After a short stall, eager retries keep a model's queues full.
    RetryStorm "retry_storm" "saturation" Some("retry_storm"),
    /// A GPU slows down while its exporter repeats an old sample.
    FrozenSamples "frozen_samples" "unknown" None,
    /// All GPUs of a model lower their clocks for heat.
    Cooling "cooling" "thermal_throttle" Some("heat"),
}

impl FaultType {
    /// Those that are injected unless others are asked for.
    pub const USUAL: &[FaultType] = FaultType::ALL.split_at(11).0;

    /// Those that can stay for days.
    pub const LASTING: &[FaultType] = {
        use FaultType::*;
        &[
            SlowerVersion,
            SlowDependency,
            Heat,
            PowerLimit,
            Neighbour,
            SlowHost,
            Network,
            LostReplicas,
            MoreCalls,
            HeavyInputs,
        ]
    };

    /// Whether it slows all the work on the GPUs that it strikes.
    pub(crate) fn slows_a_gpu(self) -> bool {
        use FaultType::*;
        self.lowers_the_clock()
            || matches!(self, FullMemory | Neighbour | Unobserved | FrozenSamples)
    }

    pub(crate) fn lowers_the_clock(self) -> bool {
        use FaultType::*;
        matches!(self, Heat | Cooling | PowerLimit | PowerBrake | ClocksSet | IdleClocks)
    }
}

impl Serialize for FaultType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
