//! A running exporter, and the tools to read it with.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use tempfile::NamedTempFile;
use testbed::{Port, paths, wait_until};

use crate::support::*;

pub struct Exporter {
    pub process: Process,
    pub port: Port,
}

impl Exporter {
    pub fn start(url: &str, options: &str) -> Self {
        let port = Port::reserve();
        let line = format!("exporter --listen 127.0.0.1:{} {options}", port.number());
        let process = Process::start(&mut sem(url, &line));
        wait_until("it listens", || process.stderr().contains("serving"));
        Self { process, port }
    }

    pub fn ask(&self, request: &str) -> String {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port.number())).unwrap();
        write!(stream, "{request} HTTP/1.0\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    pub fn scrape(&self) -> String {
        self.ask("GET /metrics").split_once("\r\n\r\n").unwrap().1.into()
    }
}

pub fn value(metrics: &str, series: &str) -> Option<f64> {
    let start = format!("redis_semaphore_{series} ");
    metrics.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
}

#[track_caller]
pub fn promtool(arguments: &[&str], input: &str) -> String {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let outcome = Command::new(paths::root().join(".tools/prometheus/bin/promtool"))
        .args(arguments)
        .current_dir(paths::root().join("monitoring"))
        .stdin(File::open(&file).unwrap())
        .output()
        .expect("`scripts/setup prometheus` installs it");
    let said = [outcome.stdout, outcome.stderr].concat();
    assert!(outcome.status.success(), "{}", String::from_utf8_lossy(&said));
    String::from_utf8(said).unwrap()
}
