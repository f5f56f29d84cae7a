//! Output of NVIDIA's tools that is not read, and what to run in its place.
//!
//! These layouts are made for people: they change between drivers, and most lack the time or the GPU's UUID.

const SMI: &str = "run `nvidia-smi --query-gpu=timestamp,uuid,index,name,utilization.gpu,memory.used,memory.total,\
                   temperature.gpu,power.draw,clocks.sm,clocks_throttle_reasons.active --format=csv -l 1`";
const DCGM: &str = "run dcgm-exporter, and give its address to `gpublame serve --scrape`";

/// What a line shows its file to be, with the remedy.
fn kind(line: &str) -> Option<(&'static str, &'static str)> {
    let line = line.to_lowercase();
    let words =
        Vec::from_iter(line.split([' ', '\t', ',', '#', '|']).filter(|word| !word.is_empty()));
    let has = |word: &str| words.contains(&word);
    let has_any = |list: &[&str]| list.iter().any(|word| has(word));
    let is_heading = line.starts_with('#');
    Some(match () {
        _ if line.contains("nvidia-smi has failed")
            || line.contains("failed to initialize nvml") =>
        {
            ("nvidia-smi's error message", "mend the driver on that host, and collect it again")
        }
        _ if line.contains("nvidia_smi_log") => ("the XML of `nvidia-smi -q -x`", SMI),
        _ if line.contains("nvsmi log") => ("the output of `nvidia-smi -q`", SMI),
        _ if line.starts_with('|') && has("nvidia-smi") => ("nvidia-smi's table", SMI),
        _ if line.starts_with("gpu ") && has("(uuid:") => ("the output of `nvidia-smi -L`", SMI),
        _ if has("gpu0") && has("affinity") => ("the output of `nvidia-smi topo`", SMI),
        _ if is_heading && has("gpu") && has("pid") => ("the output of `nvidia-smi pmon`", SMI),
        _ if has("gpu")
            && (has_any(&["gtemp", "mclk", "pviol", "rxpci", "bar1"])
                || (is_heading && has_any(&["pwr", "sm"]))) =>
        {
            ("the output of `nvidia-smi dmon`", SMI)
        }
        _ if has_any(&["pid", "process_name"]) && has_any(&["used_gpu_memory", "used_memory"]) => {
            ("the output of `nvidia-smi --query-compute-apps`", SMI)
        }
        _ if is_heading && matches!(words.first(), Some(&("entity" | "gpu/sw"))) => {
            ("the output of `dcgmi dmon`", DCGM)
        }
        _ if is_heading && has_any(&["gputl", "gract", "smact", "tmptr", "fbusd"]) => {
            ("the output of `dcgmi dmon`", DCGM)
        }
        _ if [
            "| device information",
            "execution stats",
            "health monitor report",
            "| diagnostic",
        ]
        .iter()
        .any(|heading| line.contains(heading)) =>
        {
            ("one of dcgmi's tables", DCGM)
        }
        _ if line.contains("rocm system management") => {
            ("the output of rocm-smi", "only NVIDIA's GPUs are supported")
        }
        _ => return None,
    })
}

/// The refusal for a file that starts with these lines, if it is such an output.
pub fn recognise(start: &[&str]) -> Option<String> {
    let (what, remedy) = start.iter().find_map(|line| kind(line))?;
    Some(format!("it is {what}, which gpublame does not read; {remedy}"))
}
