//! mimalloc, and the settings that keep it from holding much more memory than is in use.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::cli;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How long freed memory waits to be used again before it goes back to the system. A longer wait
/// saves page faults, and makes the process larger.
fn purge_delay_ms(command: &cli::Command) -> &'static str {
    match command {
        // 10 ms make `serve` a third faster, but under overload any wait takes it past 256 MiB.
        cli::Command::Serve(_) | cli::Command::Agent(_) => "0",
        // These take the most memory of all commands, and come to 1 GiB with 200 ms.
        cli::Command::Nightly(_) | cli::Command::Report { .. } => "50",
        // With 50 ms, `sql` is a quarter slower.
        _ => "200",
    }
}

/// Re-executes the program in the same process, since mimalloc reads its settings before `main`.
/// A setting that the user has made stays. Call it before anything is read or opened.
pub fn restart_frugal(command: &cli::Command) {
    let mut settings =
        vec![("MIMALLOC_ALLOW_THP", "0"), ("MIMALLOC_PURGE_DELAY", purge_delay_ms(command))];
    if matches!(command, cli::Command::Nightly(_) | cli::Command::Report { .. }) {
        // An idle thread would hold on to full pages that other threads have since emptied.
        settings.push(("MIMALLOC_PAGE_FULL_RETAIN", "0"));
    }
    let unset: Vec<_> =
        settings.into_iter().filter(|(key, _)| env::var_os(key).is_none()).collect();
    if let (false, Ok(program)) = (unset.is_empty(), env::current_exe()) {
        let mut arguments = env::args_os();
        let name = arguments.next().unwrap_or_default();
        // If it fails, the command runs with the defaults.
        let _ = Command::new(program).arg0(name).args(arguments).envs(unset).exec();
    }
}
