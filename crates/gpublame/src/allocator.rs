//! mimalloc, and the settings that keep it from holding much more memory than is in use.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Freed memory goes back at once. Under load the defaults make `serve` a third faster and three
/// times as large.
const DAEMON_PURGE_DELAY_MS: &str = "0";
/// A query soon needs again what it frees. The defaults make `nightly` a twentieth faster and an
/// eighth larger.
const PURGE_DELAY_MS: &str = "200";

/// Re-executes the program in the same process, since mimalloc reads its settings before `main`.
/// A setting that the user has made stays. Call it before anything is read or opened.
pub fn restart_frugal(is_daemon: bool) {
    let delay = if is_daemon { DAEMON_PURGE_DELAY_MS } else { PURGE_DELAY_MS };
    let settings = [("MIMALLOC_ALLOW_THP", "0"), ("MIMALLOC_PURGE_DELAY", delay)];
    let unset: Vec<_> =
        settings.into_iter().filter(|(key, _)| env::var_os(key).is_none()).collect();
    if let (false, Ok(program)) = (unset.is_empty(), env::current_exe()) {
        let mut arguments = env::args_os();
        let name = arguments.next().unwrap_or_default();
        // If it fails, the command runs with the defaults.
        let _ = Command::new(program).arg0(name).args(arguments).envs(unset).exec();
    }
}
