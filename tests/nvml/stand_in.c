/* A stand-in for libnvidia-ml.so.1, with as much of its interface as gpublame calls.
 *
 * NVML_GPUS is the number of GPUs (default 3). Every reading follows from the GPU's index, except:
 *   GPU 1 is a card that lacks power, violation counters and events, and is throttled for heat;
 *   GPU NVML_LOST fails at its third sample: it falls off the bus, or gives the error NVML_ERROR;
 *   GPU 0 reports the XID NVML_XID at its eighth.
 */
#include <stdio.h>
#include <stdlib.h>

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, GPU_IS_LOST = 15 };
typedef unsigned long long u64;
typedef struct { unsigned index, samples; } Gpu;
typedef struct { Gpu *gpu; } EventSet;
static const u64 MIB = 1 << 20;
static Gpu gpus[64];

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int state(Gpu *gpu) { return gpu->samples > 2 && (int)gpu->index == setting("NVML_LOST", -1) ? setting("NVML_ERROR", GPU_IS_LOST) : OK; }
static int unless_modest(Gpu *gpu) { return gpu->index == 1 ? NOT_SUPPORTED : state(gpu); }

int nvmlInit_v2(void) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = setting("NVML_GPUS", 3); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) { *gpu = &gpus[index]; (*gpu)->index = index; return OK; }
int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) { snprintf(text, size, "Stand-in G%u", gpu->index); return OK; }
int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, "GPU-00000000-0000-0000-0000-%012u", gpu->index);
    return OK;
}
int nvmlDeviceGetUtilizationRates(Gpu *gpu, struct { unsigned gpu, memory; } *rates) {
    gpu->samples++;
    rates->gpu = 60 + gpu->index;
    rates->memory = 20;
    return state(gpu);
}
int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, struct { unsigned version; u64 total, reserved, free, used; } *memory) {
    memory->total = 24000 * MIB;
    memory->reserved = 500 * MIB;
    memory->used = 6000 * MIB;
    memory->free = 17500 * MIB;
    return state(gpu);
}
int nvmlDeviceGetTemperature(Gpu *gpu, int sensor, unsigned *celsius) { *celsius = 70 + gpu->index; return state(gpu); }
int nvmlDeviceGetTemperatureThreshold(Gpu *gpu, int kind, unsigned *celsius) { *celsius = 90; return state(gpu); }
int nvmlDeviceGetPowerUsage(Gpu *gpu, unsigned *milliwatts) { *milliwatts = 123500 + gpu->samples / 10 * 7; return unless_modest(gpu); }
int nvmlDeviceGetEnforcedPowerLimit(Gpu *gpu, unsigned *milliwatts) { *milliwatts = 150000; return unless_modest(gpu); }
int nvmlDeviceGetClockInfo(Gpu *gpu, int clock, unsigned *mhz) { *mhz = 1500; return state(gpu); }
int nvmlDeviceGetMaxClockInfo(Gpu *gpu, int clock, unsigned *mhz) { *mhz = 1700; return state(gpu); }
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu *gpu, u64 *bits) { *bits = gpu->index == 1 ? 0x20 : 0; return state(gpu); }
int nvmlDeviceGetViolationStatus(Gpu *gpu, int policy, struct { u64 reference_us, violation_ns; } *status) {
    status->violation_ns = policy == 0 ? 2500000000ULL : 0;
    return unless_modest(gpu);
}
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *count, struct { unsigned pid; u64 bytes; unsigned slice[2]; } *processes) {
    int fits = *count >= 1;
    *count = 1;
    if (!fits) return INSUFFICIENT_SIZE;
    processes->pid = 4000 + gpu->index;
    processes->bytes = 5800 * MIB;
    return state(gpu);
}
int nvmlSystemGetProcessName(unsigned pid, char *text, unsigned size) { snprintf(text, size, "/opt/kyc/worker --key=secret"); return OK; }

int nvmlEventSetCreate(EventSet **set) { *set = calloc(1, sizeof **set); return OK; }
int nvmlEventSetFree(EventSet *set) { free(set); return OK; }
int nvmlDeviceRegisterEvents(Gpu *gpu, u64 kinds, EventSet *set) { set->gpu = gpu; return unless_modest(gpu); }
int nvmlEventSetWait_v2(EventSet *set, struct { Gpu *gpu; u64 kind, data; } *event, unsigned timeout_ms) {
    static int told;
    if (set->gpu->index != 0 || set->gpu->samples < 8 || !setting("NVML_XID", 0) || told++) return TIMEOUT;
    event->gpu = set->gpu;
    event->kind = 0x8;
    event->data = setting("NVML_XID", 0);
    return OK;
}
