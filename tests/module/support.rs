use testbed::{Connection, Reply, Server, wait_until};

pub const KEYS: [&str; 3] = ["s", "s:owners", "s:fencing"];

pub fn start() -> (Server, Connection) {
    let server = Server::start();
    let connection = server.connect();
    (server, connection)
}

/// Shorthands for the semaphore `s`.
pub trait Semaphore {
    /// Acquires, and fails the test unless that is granted.
    fn take(&mut self, options: &str) -> Reply;
    /// For many long leases. Valkey 9 can stop reading a large pipeline whose calls block.
    fn one_by_one(&mut self, calls: impl Iterator<Item = String>);
    fn status(&mut self, field: &str) -> Reply;
    fn holders(&mut self) -> Vec<String>;
    fn queue(&mut self) -> Vec<String>;
    fn digest(&mut self) -> Reply;
    fn wait_for_status(&mut self, field: &str, value: i64);
    /// Waits until the server's clock has reached the end of this grant.
    fn outlive(&mut self, grant: &Reply);
}

impl Semaphore for Connection {
    #[track_caller]
    fn take(&mut self, options: &str) -> Reply {
        let reply = self.ok(format!("SEM.ACQUIRE s {options}"));
        assert!(!reply.is_nil(), "refused: {options}");
        reply
    }

    #[track_caller]
    fn status(&mut self, field: &str) -> Reply {
        self.ok("SEM.STATUS s FULL")[field].clone()
    }

    fn one_by_one(&mut self, calls: impl Iterator<Item = String>) {
        calls.for_each(|call| drop(self.ok(call)));
    }

    fn holders(&mut self) -> Vec<String> {
        let mut owners = owners_in(&self.status("leases"));
        owners.sort();
        owners
    }

    fn queue(&mut self) -> Vec<String> {
        owners_in(&self.status("queue"))
    }

    fn digest(&mut self) -> Reply {
        self.ok("DEBUG DIGEST")
    }

    #[track_caller]
    fn wait_for_status(&mut self, field: &str, value: i64) {
        wait_until(&format!("{field} is {value}"), || self.status(field) == value);
    }

    fn outlive(&mut self, grant: &Reply) {
        wait_until("the lease lapses", || self.now_ms() >= grant["expires_at"].int());
    }
}

pub fn owners_in(list: &Reply) -> Vec<String> {
    list.list().iter().map(|entry| entry["owner"].text()).collect()
}

pub fn field_names(map: &Reply) -> Vec<String> {
    map.fields().into_iter().map(|(name, _)| name).collect()
}

/// Parks a call that waits for `s` with no timeout.
#[track_caller]
pub fn wait(server: &Server, options: &str) -> Connection {
    server.park(format!("SEM.ACQUIRE s BLOCK 0 {options}"))
}

pub fn granted_at(grant: &Reply) -> i64 {
    grant["expires_at"].int() - grant["ttl"].int()
}
