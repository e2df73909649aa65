//! `make demo`: four workers, two permits, and a throwaway server.

use testbed::{Connection, Reply, Server};

fn main() {
    let mut server = Server::start();
    let version = server.connect().info("redis_version");
    println!(
        "Redis {version} with the module, on 127.0.0.1:{} (pid {})",
        server.port(),
        server.pid()
    );
    let (mut a, mut b) = (server.connect(), server.connect());

    println!("\n1. The limit is 2. A and B get in, each with a lease and a fencing token.");
    call("A", &mut a, "SEM.ACQUIRE partner-api LIMIT 2 OWNER A");
    call("B", &mut b, "SEM.ACQUIRE partner-api LIMIT 2 OWNER B");

    println!("\n2. C has to wait. The server keeps its place, and C sends nothing more.");
    let mut c = park("C", &server);
    call("A", &mut a, "SEM.STATUS partner-api");

    println!("\n3. A releases, and its permit goes straight to C.");
    call("A", &mut a, "SEM.RELEASE partner-api A");
    show("C", &c.receive());

    println!(
        "\n4. B refreshes once more, for 2 seconds, and then hangs. D gets in when that lease ends."
    );
    call("B", &mut b, "SEM.REFRESH partner-api B TTL 2000");
    show("D", &park("D", &server).receive());

    println!("\n5. B wakes up. Its refresh is refused, so it knows to stop.");
    call("B", &mut b, "SEM.REFRESH partner-api B");

    server.shut_down("NOSAVE");
    println!("\nThe server is stopped. `make run` starts one for your own redis-cli.");
}

fn call(who: &str, connection: &mut Connection, command: &str) {
    println!("   {who}> {command}");
    show(who, &connection.ok(command));
}

fn park(who: &str, server: &Server) -> Connection {
    let command = format!("SEM.ACQUIRE partner-api LIMIT 2 OWNER {who} BLOCK 60000");
    println!("   {who}> {command}");
    let connection = server.park(command);
    println!("      ({who} is parked)");
    connection
}

fn show(who: &str, reply: &Reply) {
    let text = match reply {
        Reply::List(_) => {
            let fields: Vec<_> =
                reply.fields().iter().map(|(name, value)| format!("{name}={value:?}")).collect();
            fields.join(" ").replace('"', "")
        }
        _ => format!("{reply:?}"),
    };
    println!("   {who}< {text}");
}
