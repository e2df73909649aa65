//! Completions and man pages, made from the command line's definition.

use std::path::Path;
use std::{fs, io};

use clap::CommandFactory;
use clap_complete::Shell;

use crate::arguments::Arguments;

pub fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "redis-sem", &mut script);
    // For bash, clap_complete 4.6 spells our hyphen in two ways, and then completes no option.
    String::from_utf8_lossy(&script).replace("redis__subcmd__sem", "redis__sem")
}

pub fn write_pages(folder: &Path) -> io::Result<()> {
    let written = fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), folder));
    written
        .map_err(|error| io::Error::other(format!("cannot write to {}: {error}", folder.display())))
}
