//! Reads the code blocks of the docs, and runs those of docs/operating/runbooks.md.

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
    blocks("operating/servers.md", "ACL", "acl").concat()
}

/// `systemctl` asks the test to act as the service manager, and waits until it has. `redis-cli` goes to
/// the node on whose machine the step runs.
const MACHINE: &str = r#"
systemctl() { echo "systemctl $1"; read -r _; }
redis-cli() { command redis-cli -p "${NODE##*:}" "$@"; }"#;

/// A block of docs/operating/runbooks.md, with values for its variables.
#[derive(Clone)]
pub struct Step {
    script: String,
    variables: Vec<(String, String)>,
}

impl Step {
    #[track_caller]
    pub fn new(heading: &str, url: &str) -> Self {
        let [step] = Self::all(heading, url);
        step
    }

    #[track_caller]
    pub fn all<const N: usize>(heading: &str, url: &str) -> [Self; N] {
        let all: [_; N] = blocks("operating/runbooks.md", heading, "sh").try_into().expect(heading);
        let variables = vec![("REDIS_SEM_URL".into(), url.into())];
        all.map(|block| Self {
            script: format!("{MACHINE}\n{block}"),
            variables: variables.clone(),
        })
    }

    pub fn set(mut self, variable: &str, value: impl ToString) -> Self {
        self.variables.push((variable.into(), value.to_string()));
        self
    }

    pub fn node(self, variable: &str, server: &Server) -> Self {
        self.set(variable, format!("127.0.0.1:{}", server.port()))
    }

    /// Runs it on the machine of `server`, which `systemctl` then stops and starts.
    pub fn run_at(self, server: &mut Server) {
        let Self { script, variables } = self.node("NODE", server);
        let mut command = bash(&script, &program());
        command.envs(variables).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = command.spawn().unwrap();
        let mut answers = shell.stdin.take().unwrap();
        for line in BufReader::new(shell.stdout.take().unwrap()).lines().map(Result::unwrap) {
            println!("{line}");
            let Some(verb) = line.strip_prefix("systemctl ") else { continue };
            if verb != "start" {
                server.signal(rustix::process::Signal::TERM);
                assert!(server.wait_exit().success());
            }
            if verb != "stop" {
                server.restart();
            }
            writeln!(answers).unwrap();
        }
        assert!(shell.wait().unwrap().success(), "this failed:\n{script}");
    }
}
