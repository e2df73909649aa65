use redis_semaphore_core::{Admission, Error, Key, MAX_TOKEN, Store, Ticket};

use crate::rig::{Rig, START, call, request};

#[test]
fn tokens_follow_the_clock_and_rise_when_it_stands_or_steps_back() {
    let mut rig = Rig::new();
    assert_eq!(rig.take("a", &request(9, 10)).token, START.unix_us);
    assert_eq!(rig.take("b", &request(9, 10)).token, START.unix_us + 1);
    rig.now.unix_us -= 3_600_000_000;
    rig.memory.delete(Key::Fencing);
    assert_eq!(rig.take("c", &request(9, 10)).token, START.unix_us + 2);
}

#[test]
fn a_new_process_with_a_slow_clock_goes_on_from_the_stored_token() {
    let mut rig = Rig::new();
    rig.take("a", &request(9, 10));
    rig.tokens = Default::default();
    rig.now.unix_us -= 3_600_000_000;
    assert_eq!(rig.take("b", &request(9, 10)).token, START.unix_us + 1);
    rig.advance(3_600_000);
    assert!(rig.memory.exists(Key::Fencing), "the clock has not passed the token yet");
    rig.advance(10_000);
    assert!(!rig.memory.exists(Key::Fencing));
}

#[test]
fn the_last_exact_token_is_issued_and_the_next_is_an_error_for_callers_and_waiters() {
    let mut rig = Rig::new();
    rig.take("a", &request(1, 10));
    for (ticket, owner) in [b"b", b"c"].into_iter().enumerate() {
        let admission = rig.run(|semaphore| {
            semaphore.acquire(owner, &request(1, 10), 0, call(Ticket(ticket as u64)), true)
        });
        assert_eq!(admission, Ok(Admission::Queued));
    }
    rig.memory.put_token(MAX_TOKEN - 1);
    rig.advance(10);
    rig.advance(10);
    assert_eq!(rig.answers[0].1.clone().unwrap().unwrap().token, (1 << 53) - 1);
    assert_eq!(rig.answers[1].1, Err(Error::BadFencingValue));
    assert_eq!(
        rig.run(|semaphore| semaphore.acquire(
            b"d",
            &request(1, 10),
            0,
            call(Ticket(u64::MAX)),
            false
        )),
        Err(Error::BadFencingValue)
    );
}
