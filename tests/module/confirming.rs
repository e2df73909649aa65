//! Calls that must be confirmed, where they can't block or shouldn't.

use testbed::{Server, wait_for};

#[test]
fn inside_a_transaction_or_a_script_such_a_call_is_refused_with_the_cure() {
    let server = Server::start();
    let mut client = server.connect();
    client.ok("SEM.ACQUIRE s LIMIT 9 OWNER a");
    let before = client.ok("DEBUG DIGEST");
    for call in ["SEM.ACQUIRE s LIMIT 9 TTL 60000", "SEM.REFRESH s a PERSIST", "SEM.RESIZE s a 2"] {
        let in_transaction = client.pipeline(["MULTI", call, "EXEC"])[2].list()[0].clone();
        let script = ["EVAL", "return redis.pcall(unpack(ARGV))", "0"];
        let in_script =
            client.call_args(&Vec::from_iter(script.into_iter().chain(call.split(' '))));
        for refusal in [in_transaction, in_script] {
            assert_eq!(refusal.code(), Some("SEMCONFIRM"), "{call}");
            assert!(refusal.error().contains("pass INBOX"));
        }
    }
    assert_eq!(client.ok("DEBUG DIGEST"), before);
}

#[test]
fn with_an_inbox_the_reply_is_an_event_and_the_connection_goes_on() {
    let server = Server::start();
    let (mut client, mut listener) = (server.connect(), server.connect());
    client.ok("SEM.ACQUIRE s LIMIT 9 OWNER a PERSIST");
    listener.ok("SEM.LISTEN box");
    for (call, reply) in [("SEM.REFRESH s a", -1), ("SEM.RESIZE s a 4", 4), ("SEM.RELEASE s a", 1)]
    {
        let replies = client.pipeline(["MULTI", &format!("{call} tag 7 inbox box"), "EXEC"]);
        assert_eq!(replies[2].list()[0], "WAITING");
        let event = wait_for("its event", || listener.ok("SEM.LISTEN box").list().first().cloned());
        assert!(event["event"] == "confirmed" && event["owner"] == "a", "{event:?}");
        assert_eq!((event["tag"].int(), event["reply"].int()), (7, reply));
    }
    assert!(client.ok("SEM.REFRESH s a INBOX box").is_nil());
    assert!(client.call("SEM.REFRESH s a TAG 1").error().contains("TAG needs INBOX"));
}
