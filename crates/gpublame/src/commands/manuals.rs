//! Shell completions and man pages, for the archive.

use std::path::Path;
use std::{fs, io};

use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;

pub fn write(folder: &Path) -> io::Result<()> {
    let (completions, pages) = (folder.join("completions"), folder.join("man/man1"));
    [&completions, &pages].into_iter().try_for_each(fs::create_dir_all)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut Cli::command(), "gpublame", &completions)?;
    }
    clap_mangen::generate_to(Cli::command(), pages)
}
