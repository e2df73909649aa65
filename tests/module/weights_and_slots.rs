use crate::support::*;

#[test]
fn a_weight_is_all_or_nothing_at_any_size() {
    let (_server, mut redis) = start();
    let limit = 1_i64 << 48;
    assert_eq!(
        redis.take(&format!("LIMIT {limit} OWNER a PERMITS {}", limit - 2))["used"],
        limit - 2
    );
    assert!(redis.call(format!("SEM.ACQUIRE s LIMIT {limit} PERMITS 3")).is_nil());
    assert_eq!(redis.take(&format!("LIMIT {limit} PERMITS 2"))["used"], limit);
    redis.ok("SEM.RELEASE s a");
    assert_eq!(redis.status("used"), 2);
}

#[test]
fn a_lapsed_lease_gives_back_its_weight_and_its_slot() {
    let (_server, mut redis) = start();
    redis.take("LIMIT 5 OWNER a PERMITS 3");
    redis.take("LIMIT 5 OWNER b SLOT");
    redis.take("LIMIT 5 OWNER c SLOT");
    redis.pipeline(["SEM.REFRESH s a TTL 5", "SEM.REFRESH s b TTL 5"]);
    redis.wait_for_status("used", 1);
    let grant = redis.take("LIMIT 5 SLOT");
    assert_eq!((grant["slot"].int(), grant["used"].int()), (0, 2));
}

#[test]
fn a_slot_is_the_lowest_free_number_and_is_handed_on() {
    let (server, mut redis) = start();
    let grants =
        redis.pipeline((0..200).map(|owner| format!("SEM.ACQUIRE s LIMIT 200 SLOT OWNER {owner}")));
    assert!(grants.iter().map(|grant| grant["slot"].int()).eq(0..200));
    let mut waiter = wait(&server, "LIMIT 200 SLOT");
    redis.pipeline([130, 199, 63, 64].map(|owner| format!("SEM.RELEASE s {owner}")));
    assert_eq!(waiter.receive()["slot"], 130);
    assert_eq!([(); 3].map(|()| redis.take("LIMIT 200 SLOT")["slot"].int()), [63, 64, 199]);
}
