//! Reads the code blocks of the docs, and runs those of docs/runbooks.md.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use testbed::Server;

use crate::support::{bash, program};

/// The blocks in this language under the heading, without the indentation of a list.
#[track_caller]
pub fn blocks(page: &str, heading: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(testbed::paths::root().join("docs").join(page)).unwrap();
    let (_, rest) = text.split_once(&format!("# {heading}\n")).expect(heading);
    let section = rest.split("\n##").next().unwrap();
    let fenced = section.split("```").skip(1).step_by(2);
    let blocks = fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
    blocks.map(|block| block.lines().map(|line| format!("{}\n", line.trim())).collect()).collect()
}

/// The lines of the ACL file, in which every password is `change-me`.
pub fn users() -> String {
    blocks("operations.md", "ACL", "acl").concat()
}

/// Asks the test to act as the service manager, and waits until it has.
const SYSTEMCTL: &str = r#"systemctl() { echo "systemctl $1"; read -r _; }"#;

/// A block of docs/runbooks.md, with values for its variables.
pub struct Step {
    script: String,
    variables: Vec<(String, String)>,
}

impl Step {
    #[track_caller]
    pub fn new(heading: &str) -> Self {
        let [functions, step] = ["Preparation", heading].map(|heading| {
            let [block] = blocks("runbooks.md", heading, "sh").try_into().expect("one block");
            block
        });
        Self { script: format!("{SYSTEMCTL}\n{functions}{step}"), variables: Vec::new() }
    }

    pub fn set(mut self, variable: &str, value: impl ToString) -> Self {
        self.variables.push((variable.into(), value.to_string()));
        self
    }

    pub fn node(self, variable: &str, server: &Server) -> Self {
        self.set(variable, format!("127.0.0.1:{}", server.port()))
    }

    pub fn run(self) {
        self.run_with(|verb| panic!("this step has no server to {verb}"));
    }

    /// Runs it on the machine of `server`, which `systemctl` then stops and starts.
    pub fn run_at(self, server: &mut Server) {
        self.run_with(|verb| {
            if verb != "start" {
                server.signal(rustix::process::Signal::TERM);
                assert!(server.wait_exit().success());
            }
            if verb != "stop" {
                server.restart();
            }
        });
    }

    fn run_with(self, mut systemctl: impl FnMut(&str)) {
        let mut command = bash(&self.script, &program());
        command.envs(self.variables).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = command.spawn().unwrap();
        let mut answers = shell.stdin.take().unwrap();
        for line in BufReader::new(shell.stdout.take().unwrap()).lines().map(Result::unwrap) {
            println!("{line}");
            if let Some(verb) = line.strip_prefix("systemctl ") {
                systemctl(verb);
                writeln!(answers).unwrap();
            }
        }
        assert!(shell.wait().unwrap().success(), "this failed:\n{}", self.script);
    }
}
