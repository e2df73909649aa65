//! `exporter`: serves Prometheus metrics over HTTP.

use std::{io, thread};

use redis_semaphore_client::Client;
use tiny_http::{Header, Method, Response, Server};

use super::scrape::Scraper;
use crate::arguments::Exporter;
use crate::failure::Failure;
use crate::runtime;
use crate::show::prometheus;
use crate::streams::say;

const CONTENT_TYPE: &str = "Content-Type: text/plain; version=0.0.4; charset=utf-8";

/// It returns only with a failure.
pub fn serve(client: Client, options: &Exporter) -> Result<String, Failure> {
    let server = Server::http(options.listen).map_err(|error| {
        io::Error::other(format!("cannot listen on {}: {error}", options.listen))
    })?;
    say(format!("serving http://{}/metrics", server.server_addr()));
    let (runtime, mut scraper) = (runtime::new()?, Scraper::new(client, options));
    let mut told = Vec::new();
    // One scrape at a time, so that no number of requests multiplies the load on the servers.
    loop {
        let request = server.recv()?;
        let (status, body) = match (request.method(), request.url().split('?').next()) {
            (Method::Get | Method::Head, Some("/metrics")) => {
                let scrape = runtime.block_on(scraper.scrape());
                scrape.errors.iter().filter(|error| !told.contains(*error)).for_each(say);
                told.clone_from(&scrape.errors);
                (200, prometheus::scrape(&scrape))
            }
            (_, Some("/metrics")) => (405, "Use GET.\n".into()),
            _ => (404, "The metrics are at /metrics.\n".into()),
        };
        let kind: Header = CONTENT_TYPE.parse().expect("it is a header");
        let response = Response::from_string(body).with_status_code(status).with_header(kind);
        // A client that doesn't read must not hold up the next.
        drop(thread::Builder::new().spawn(move || request.respond(response)));
    }
}
