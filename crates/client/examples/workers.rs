//! Five workers share two numbered seats. Start a server with `make run`, then:
//!
//!     cargo run -p redis-semaphore-client --example workers

use std::env;
use std::time::Duration;

use futures_util::future::try_join_all;
use redis_semaphore_client::{Client, Result, Semaphore};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), String> {
    let url = env::var("REDIS_URL").unwrap_or_else(|_| "redis://127.0.0.1:6379".into());
    run(&url).await.map_err(|error| error.to_string())
}

pub async fn run(url: &str) -> Result<()> {
    let seats = Client::open(url)?.semaphore("semaphore:{example}").limit(2);
    try_join_all((1..=5).map(|worker| work(worker, &seats))).await?;
    Ok(())
}

async fn work(worker: u32, seats: &Semaphore) -> Result<()> {
    let permit = seats.request().slot().acquire().await?;
    let seat = permit.slot().expect("it was asked for");
    println!("worker {worker} has seat {seat} with token {}", permit.token());
    tokio::select! {
        () = tokio::time::sleep(Duration::from_millis(300)) => println!("worker {worker} is done"),
        loss = permit.lost() => println!("worker {worker} stops: {loss}"),
    }
    permit.release().await
}
