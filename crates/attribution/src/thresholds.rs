//! The numbers at which rules decide, and those that several steps share, each with its reason.

use gpublame_telemetry::time::{HOUR, MILLISECOND, MINUTE};

// Reconstructing queues.

/// A gap before a call is a wait if its process was busy for this share of it. The rest is network time.
pub const BUSY_GAP: f64 = 0.7;
/// Under sampling it is a wait if the weighted work around it is this share of the time. A healthy pool stays below it.
pub const FULL_LOAD: f64 = 0.85;
/// A pause lasts at least this long, and as long as so many calls. A shorter silence is ordinary work.
pub const MIN_PAUSE_NS: i64 = 200 * MILLISECOND;
pub const PAUSE_IN_CALLS: f64 = 3.0;
/// If calls still take this many times as long after a silence, the process was slow and did not stand still.
pub const SLOW_AFTER_A_PAUSE: f64 = 2.0;

// Finding slowdowns.

/// Work that takes less than this many times its baseline is not slow. Healthy cards differ by a tenth.
pub const SLOW_RATIO: f64 = 1.15;
/// A slowdown must lie this many standard errors above the baseline. Chance gives that about once in
/// ten thousand calls.
pub const SLOW_STANDARD_ERRORS: f64 = 4.0;
/// Times are taken to vary at least this much, or every hiccup of a steady model would be a slowdown.
pub const MIN_SPREAD: f64 = 0.08;
/// One call adds at most this many deviations to the CUSUM, so that one outlier makes no slowdown.
pub const CUSUM_CLIP: f64 = 2.0;
/// A slowdown has ended when the CUSUM has fallen this far from its peak, which takes two healthy calls.
pub const CUSUM_RELAPSE: f64 = 4.0;
/// Calls further apart than this say nothing of the time between them.
pub const LONGEST_CALL_GAP_NS: i64 = 10 * MINUTE;
/// Slow work that is described as this long is a lasting change. An hour with its margins is shorter.
pub const LASTING_NS: i64 = 2 * HOUR;
/// A slowdown of fewer calls than this may be a run of large inputs.
pub const MIN_SLOW_CALLS: usize = 3;
/// A baseline of fewer times than this is a guess.
pub const MIN_HISTORY: usize = 10;

// Reading GPU samples.

/// An idle GPU lowers its clock and its power by itself, so they are read only from this utilisation.
pub const BUSY_UTIL: f64 = gpublame_telemetry::throttle::BUSY_UTIL;
/// A small model never makes a GPU that busy. Samples then count from this utilisation.
pub const ACTIVE_UTIL: f64 = 0.05;
/// Samples within this share of one utilisation are equally busy, so their power can be compared.
pub const EQUALLY_BUSY: f64 = 0.15;
/// A GPU needs this many samples outside slowdowns to have a baseline.
pub const MIN_BASELINE_SAMPLES: usize = 5;
/// With less than this share of the expected samples, a gap may hide what happened.
pub const MIN_COVERAGE: f64 = 0.5;
/// From this ratio of utilisation to traced work, untraced work is the rule on a GPU and proves nothing.
/// Sampling error and work at the edges of calls stay well below it.
pub const MOSTLY_UNTRACED: f64 = 1.35;

// Throttling.

/// A throttle reason holds if it is set for this share of the busy time. Healthy cards flicker below it.
pub const THROTTLED_SHARE: f64 = 0.5;
/// A clock or a power limit has fallen when it is below this share of its baseline. Boost varies less.
pub const CLOCK_FELL: f64 = 0.9;
/// With no slowdown to compare with, a clock counts only below this share, as in the live alert.
pub const CLOCK_FELL_FAR: f64 = gpublame_telemetry::throttle::CLOCK_FELL_FAR;
/// A lower clock is the cause only if it explains this share of the slowdown, in logarithms.
pub const CLOCK_EXPLAINS: f64 = 0.4;
/// Where no clock is reported, an equally busy GPU that draws less than this share of its power is throttled.
pub const POWER_FELL: f64 = 0.8;
/// A GPU that draws this share of its power limit is at the limit, which the driver approaches from below.
pub const AT_POWER_LIMIT: f64 = 0.93;
/// A lowered limit counts from this share, if the GPU also draws clearly less than it did before.
pub const NEAR_POWER_LIMIT: f64 = 2.0 / 3.0;
/// Data-centre cards begin to throttle for heat at 83 to 87 °C.
pub const HOT_C: f64 = 83.0;
/// A card that states its own slowdown temperature begins to throttle this far below it.
pub const SLOWDOWN_MARGIN_C: f64 = 5.0;
/// Below this temperature no card throttles for heat.
pub const COOL_C: f64 = 78.0;
/// Clocks sink between calls that are at least this far apart, and this many times further than in health.
pub const IDLE_GAP_MS: f64 = 1000.0;
pub const IDLE_GAP_ROSE: f64 = 2.0;

// Memory, neighbours and host work.

/// Memory has run out from this share. Runtimes that reserve it on purpose stop at 90 to 95%.
pub const VRAM_FULL: f64 = 0.97;
/// It must also be this much fuller than in health.
pub const VRAM_ROSE: f64 = 0.01;
/// A CUDA context alone takes about this much, so a new process takes at least as much.
pub const PROCESS_MIB: f64 = 256.0;
/// Utilisation that exceeds traced work by this much is another process's, and no error of sampling.
pub const UNTRACED_UTIL: f64 = 0.15;
/// Another process can slow a GPU only by keeping it this busy.
pub const CONTENDED_UTIL: f64 = 0.85;
/// Utilisation is compared with traced work only over this many samples, and is sure from the second number.
pub const MIN_UTIL_SAMPLES: usize = 3;
pub const SURE_UTIL_SAMPLES: usize = 10;
/// The time went to the host if the GPU did less than this share of the extra work.
pub const IDLE_GPU_SHARE: f64 = 0.6;
/// A GPU that is at least this busy cannot be called idle, whatever the arithmetic says.
pub const IDLE_UTIL: f64 = 0.8;
/// A GPU that never shows this utilisation is not being used.
pub const UNTOUCHED_UTIL: f64 = 0.02;
/// A GPU that still did its usual work for each call would have shown in this many samples.
pub const MISSED_SAMPLES: f64 = 5.0;
/// Another process slows every call. If fewer than this share were slow, the calls themselves differed.
pub const ALL_CALLS_SLOW: f64 = 0.8;
/// This share will do where no other replica slowed, since a slowdown takes in the draining of its queue.
pub const MOST_CALLS_SLOW: f64 = 0.5;

// Heavier inputs.

/// An attribute marks heavy calls if they take this many times the others' work, beyond what they did before.
pub const HEAVY_CONTRAST: f64 = 1.2;
/// That must be this many standard errors, since every value of every attribute is tried.
pub const HEAVY_STANDARD_ERRORS: f64 = 4.0;
/// With no attribute, a call is heavy from this multiple of its usual work, and light below the second.
pub const HEAVY_CALL: f64 = 2.0;
pub const LIGHT_CALL: f64 = 1.3;

// Batch delays.

/// Batches left on a timer if so many of them, and this share of those that waited, waited equally long.
pub const MIN_TIMED_BATCHES: usize = 3;
pub const TIMED_SHARE: f64 = 0.5;

// New replicas and versions.

/// A replica is new if its model was being served this long before its first call.
pub const NEW_REPLICA_NS: i64 = 2 * MINUTE;
/// Slowness that outlasts this is no warm-up.
pub const LONGEST_WARM_UP_NS: i64 = 3 * MINUTE;
/// A slower version is sure after this many calls.
pub const SURE_VERSION_CALLS: usize = 10;

// Queues and traffic.

/// The calls that a request makes to a model are taken to vary by this share of their mean.
pub const CALLS_EACH_SPREAD: f64 = 0.5;
/// An XID shows within this long of the last call that its GPU served, since exporters collect only so often.
pub const XID_REACH_NS: i64 = 2 * MINUTE;
/// A wait is accounted for if traced work filled this share of it.
pub const WAIT_ACCOUNTED: f64 = 0.6;
/// A GPU below this utilisation during a wait was not serving calls that a sampler hid.
pub const UNUSED_UTIL: f64 = 0.1;
/// Another model has taken a GPU if it used this share of the time.
pub const CO_TENANT_SHARE: f64 = 0.3;
/// A pool is too small from this utilisation, at which random arrivals wait for longer than they work.
pub const UNDERSIZED_UTIL: f64 = 0.7;
/// A wait of this many calls' work is more than chance, whatever the traffic.
pub const LONG_QUEUE: f64 = 4.0;
/// A replica runs calls side by side if a call's fair share of the GPU is usually below this share of its time there.
pub const PARALLEL_SHARE: f64 = 0.75;
/// A replica that runs calls side by side has slowed if they take this many times their usual time at its usual traffic.
pub const SLOW_IN_PARALLEL: f64 = 2.0;
/// That must last this long, since calls that come at random crowd a GPU for seconds, and nothing else
/// may have moved for this share of the time.
pub const PARALLEL_NS: i64 = MINUTE;
pub const PARALLEL_EXPLAINED: f64 = 0.25;
/// A call that waited through this share of another's time was in the same queue.
pub const WAITED_ALONGSIDE: f64 = 0.5;
/// A wait for a worker explains a span's excess only if it is this share of it.
pub const POOL_WAIT_SHARE: f64 = 0.5;
/// A pool of workers is full at this share of the most requests that it held within the minute around.
pub const POOL_FULL: f64 = 0.85;
/// A worker takes its next request within this long of ending the last.
pub const HANDOVER_NS: i64 = 50 * MILLISECOND;
/// A fault kept a pool's workers if it was this share of their requests' time.
pub const KEPT_WORKERS: f64 = 0.3;

// Spans outside model calls.

/// A time within this many deviations of its baseline, and at most the second number times it, is everyday variation.
pub const EVERYDAY_DEVIATIONS: f64 = 2.5;
pub const EVERYDAY_RATIO: f64 = 3.0;
/// Another hop is slow too if its excess is this share of the one in question.
pub const HOP_ALSO_SLOW: f64 = 0.2;
/// An end is to blame if its other hops are slow at least this share as often as the hop in question.
pub const HOP_SHARED: f64 = 0.25;
/// The way to a replica is slow if this share of the hops to it are. Fewer may have met pauses.
pub const HOPS_SLOW: f64 = 0.5;

// Choosing among stages and causes.

/// A stage, or a cause within it, is clearly the one if it weighs this many times the next.
pub const CLEAR_LEAD: f64 = 2.0;
/// Where even a healthy run misses the budget, an excess below this share of the total is beside the point.
pub const MINOR_EXCESS: f64 = 0.2;
/// Everyday variation weighs this much against a fault. Most slow verifications had some bad luck too,
/// and nobody can mend that.
pub const EVERYDAY_WEIGHT: f64 = 0.4;
/// A stage that cost less than this share of the worst one's cost is not looked into.
pub const NEGLIGIBLE_STAGE: f64 = 0.05;
/// An excess below this share of the largest in its stage is noise, and is not compared with other traces.
pub const NOISE_FLOOR: f64 = 0.001;
