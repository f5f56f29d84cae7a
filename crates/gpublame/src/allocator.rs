//! mimalloc, and its settings for the commands that run for months.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// No huge pages, and freed memory goes back at once. Under load the defaults make `serve` a third
/// faster and three times as large.
const FRUGAL: [(&str, &str); 2] = [("MIMALLOC_ALLOW_THP", "0"), ("MIMALLOC_PURGE_DELAY", "0")];

/// Re-executes the program in the same process, since mimalloc reads its settings before `main`.
/// A setting that the user has made stays. Call it before anything is read or opened.
pub fn restart_frugal() {
    let unset: Vec<_> = FRUGAL.into_iter().filter(|(key, _)| env::var_os(key).is_none()).collect();
    if let (false, Ok(program)) = (unset.is_empty(), env::current_exe()) {
        let mut arguments = env::args_os();
        let name = arguments.next().unwrap_or_default();
        // If it fails, the command runs with the defaults.
        let _ = Command::new(program).arg0(name).args(arguments).envs(unset).exec();
    }
}
