use std::sync::Arc;

use crate::shim::{Field, Shim};
use crate::{Connection, Server, wait_until};

/// A silent cut between two groups of [shimmed](crate::Launch::shimmed) servers.
///
/// The kernel drops their packets to each other, so connections stay open, new ones hang, and what
/// was sent arrives after the healing. Clients, and servers in neither group, reach both sides.
/// A server is in one partition at a time, and must run when that begins and when it heals. While
/// it is dead, the other side's connections to it are refused as usual.
#[must_use = "it lasts until it is healed"]
pub struct Partition {
    members: Vec<(u16, Arc<Shim>)>,
}

impl Partition {
    pub fn between<'a>(
        one: impl IntoIterator<Item = &'a Server>,
        other: impl IntoIterator<Item = &'a Server>,
    ) -> Self {
        let join = |side| {
            move |server: &Server| {
                server.shim().set(Field::Side, side);
                (server.port(), Arc::clone(server.shim()))
            }
        };
        let members = one.into_iter().map(join(1)).chain(other.into_iter().map(join(2))).collect();
        let partition = Self { members };
        partition.await_members();
        partition
    }

    /// Cuts the servers on these ports off from the rest of `all`.
    pub fn around<'a>(ports: &[u16], all: impl IntoIterator<Item = &'a Server>) -> Self {
        let (inside, outside): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|server| ports.contains(&server.port()));
        Self::between(inside, outside)
    }

    /// Traffic resumes with TCP's next retransmission.
    pub fn heal(self) {
        self.members.iter().for_each(|(_, shim)| shim.set(Field::Side, 0));
        self.await_members();
    }

    fn await_members(&self) {
        for (port, shim) in &self.members {
            // The shim acts at the next turn of the event loop, which a connection brings on.
            drop(Connection::open(*port));
            wait_until("the server takes its side", || {
                shim.get(Field::SideInForce) == shim.get(Field::Side)
            });
        }
    }
}
