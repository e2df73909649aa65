//! Runs every `redis` block of the README and the docs through redis-cli, each on an empty server.
//!
//! A line that starts with `> ` is a command, and the lines after it are its output, up to a `...`
//! if there is one. Times, tokens and ids may differ. Two spaces and `#` start a remark.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Stdio};

use testbed::{Server, paths, wait_until};

const PARKED: &str = "# in another terminal";

fn without_remark(line: &str) -> &str {
    line.split("  #").next().unwrap().trim()
}

/// One redis-cli, whose connection lasts for a whole block.
struct Terminal {
    cli: Child,
    output: BufReader<ChildStdout>,
}

impl Terminal {
    fn open(server: &Server) -> Self {
        let mut cli = server
            .cli()
            .args(["-3", "--no-raw"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Self { output: BufReader::new(cli.stdout.take().unwrap()), cli }
    }

    fn run(&mut self, command: &str) -> String {
        writeln!(self.cli.stdin.as_ref().unwrap(), "{command}\nECHO end-of-output").unwrap();
        let lines = self.output.by_ref().lines().map(Result::unwrap);
        lines.take_while(|line| !line.contains("end-of-output")).map(|line| line + "\n").collect()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.cli.wait().unwrap();
    }
}

/// Notes which real number stands for each of the page's long ones, so that later commands can use it.
fn agree(shown: &str, real: &str, numbers: &mut HashMap<String, String>) -> bool {
    let is_long_number =
        |word: &str| word.len() >= 13 && word.bytes().all(|byte| byte.is_ascii_digit());
    let varies = ["\"waited\"", "\"retry_after\"", "\"client_id\""]
        .iter()
        .any(|field| shown.contains(field));
    let (shown, real): (Vec<_>, Vec<_>) =
        (shown.split_whitespace().collect(), real.split_whitespace().collect());
    shown.len() == real.len()
        && shown.iter().zip(&real).all(|(&shown, &real)| {
            if is_long_number(shown) && is_long_number(real) && shown.len() == real.len() {
                numbers.insert(shown.into(), real.into());
                return true;
            }
            let is_uuid = |word: &str| uuid::Uuid::parse_str(word.trim_matches('"')).is_ok();
            shown == real
                || (varies && shown.parse::<u64>().is_ok())
                || (is_uuid(shown) && is_uuid(real))
        })
}

fn check_block(server: &Server, block: &str) {
    let mut redis = server.connect();
    wait_until("the last block's inbox closes", || redis.info_int("semaphore_inboxes") == 0);
    redis.ok("FLUSHALL");
    let mut terminal = Terminal::open(server);
    let (mut numbers, mut parked) = (HashMap::<String, String>::new(), Vec::new());
    for exchange in block.split("\n> ").skip(1) {
        let (line, shown) = exchange.split_once('\n').unwrap_or((exchange, ""));
        let command =
            numbers.iter().fold(without_remark(line).to_owned(), |command, (shown, real)| {
                command.replace(shown, real)
            });
        if line.contains(PARKED) {
            parked.push(server.park(command));
            continue;
        }
        let output = terminal.run(&command);
        // redis-cli adds the time that a slow command took.
        let mut real =
            output.lines().filter(|line| !(line.starts_with('(') && line.ends_with("s)")));
        let shown: Vec<_> =
            shown.lines().map(without_remark).filter(|line| !line.is_empty()).collect();
        let mut start = shown.iter().take_while(|&&line| line != "...");
        let starts_alike =
            start.all(|shown| real.next().is_some_and(|real| agree(shown, real, &mut numbers)));
        let ends_alike = if shown.contains(&"...") {
            ["1#", " 1#", "1) 1#"].iter().any(|start| output.starts_with(start))
        } else {
            real.next().is_none()
        };
        assert!(starts_alike && ends_alike, "> {exchange}\nbut the server says:\n{output}");
    }
}

/// The manual, and the other pages that link to it.
fn pages() -> Vec<PathBuf> {
    let inside = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let folders = inside(paths::root().join("docs")).filter(|path| path.is_dir());
    let others =
        ["", "docs", "examples", "examples/gateway"].map(|folder| paths::root().join(folder));
    let files = folders.chain(others).flat_map(inside);
    files.filter(|path| path.extension().is_some_and(|it| it == "md")).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let letters = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        letters.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    let mut broken = Vec::new();
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            if !(target.exists() && (heading.is_empty() || has_heading())) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_examples_give_the_output_that_they_show() {
    let server = Server::start();
    let mut examples = String::new();
    for page in pages() {
        for block in fs::read_to_string(page).unwrap().split("```redis").skip(1) {
            let block = block.split("```").next().unwrap();
            check_block(&server, block);
            examples.push_str(block);
        }
    }
    for command in server.connect().ok("COMMAND LIST FILTERBY MODULE semaphore").list() {
        assert!(
            examples.contains(&format!("> {}", command.text().to_uppercase())),
            "no example of {command:?}"
        );
    }
}
