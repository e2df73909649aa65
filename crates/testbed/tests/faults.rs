//! The faults that the shim injects are the ones that it claims.
#![cfg(target_os = "linux")]

use std::time::UNIX_EPOCH;

use testbed::{Launch, Partition, Server, wait_until};

fn shimmed() -> Server {
    Launch { shimmed: true, ..Launch::bare(&[]) }.start()
}

#[test]
fn a_partition_is_silent_both_ways_and_loses_nothing() {
    let [primary, cut_off, neutral, latecomer] = [(); 4].map(|()| shimmed());
    cut_off.follow(&primary);
    neutral.follow(&primary);
    let partition = Partition::between([&primary], [&cut_off, &latecomer]);

    let (mut writer, mut reader) = (primary.connect(), cut_off.connect());
    writer.ok("SET key value");
    latecomer.connect().ok(format!("REPLICAOF 127.0.0.1 {}", primary.port()));
    neutral.catch_up(&primary);
    wait_until("the primary misses acknowledgements", || writer.info("slave0").contains("lag=2"));
    assert!(reader.ok("GET key").is_nil());
    assert_eq!(reader.info("master_link_status"), "up");
    assert_eq!(writer.info_int("connected_slaves"), 2);
    assert!(!latecomer.log().contains("Error"), "{}", latecomer.log());

    partition.heal();
    cut_off.catch_up(&primary);
    latecomer.wait_in_sync(&primary);
    assert_eq!(reader.ok("GET key"), "value");
    assert_eq!(writer.info_int("sync_partial_ok"), 0, "the old connection went on");
}

#[test]
fn steps_of_the_clock_add_up_to_the_millisecond() {
    let server = shimmed();
    server.step_clock(3_600_000);
    server.step_clock(-7_200_750);
    let true_ms = || UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    let (before, told, after) = (true_ms(), server.connect().now_ms(), true_ms());
    // Valkey's clock may be a millisecond old.
    assert!((before - 2..=after).contains(&(told + 3_600_750)), "{before} {told} {after}");
}
