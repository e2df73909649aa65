//! `exporter`: serves Prometheus metrics over HTTP.

use std::{io, iter, thread};

use tiny_http::{Header, Method, Request, Response, Server};

use super::scrape::Scraper;
use crate::arguments::Exporter;
use crate::failure::Failure;
use crate::runtime;
use crate::show::prometheus;
use crate::streams::say;

const CONTENT_TYPE: &str = "Content-Type: text/plain; version=0.0.4; charset=utf-8";

/// It returns only with a failure.
pub fn serve(url: &str, options: &Exporter) -> Result<String, Failure> {
    let mut scraper = Scraper::new(url, options)?;
    let server = Server::http(options.listen).map_err(|error| {
        io::Error::other(format!("cannot listen on {}: {error}", options.listen))
    })?;
    say(format!("serving http://{}/metrics", server.server_addr()));
    let (runtime, mut told) = (runtime::new()?, Vec::new());
    // One scrape at a time, so that no number of requests multiplies the load on the servers.
    loop {
        let first = server.recv()?;
        let mut metrics = None;
        if is_scrape(&first) {
            let scrape = runtime.block_on(scraper.scrape());
            scrape.errors.iter().filter(|error| !told.contains(*error)).for_each(say);
            told.clone_from(&scrape.errors);
            metrics = Some(prometheus::scrape(&scrape));
        }
        // Those that came meanwhile share its result, or they would wait for one scrape after another.
        let meanwhile = iter::from_fn(|| metrics.as_ref().and_then(|_| server.try_recv().ok()?));
        for request in iter::once(first).chain(meanwhile) {
            let (status, body) = match &metrics {
                Some(metrics) if is_scrape(&request) => (200, metrics.as_str()),
                _ if is_for_metrics(&request) => (405, "Use GET.\n"),
                _ => (404, "The metrics are at /metrics.\n"),
            };
            let kind: Header = CONTENT_TYPE.parse().expect("it is a header");
            let response = Response::from_string(body).with_status_code(status).with_header(kind);
            // A client that doesn't read must not hold up the next.
            drop(thread::Builder::new().spawn(move || request.respond(response)));
        }
    }
}

fn is_for_metrics(request: &Request) -> bool {
    request.url().split('?').next() == Some("/metrics")
}

fn is_scrape(request: &Request) -> bool {
    is_for_metrics(request) && matches!(request.method(), Method::Get | Method::Head)
}
