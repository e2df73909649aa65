use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::Port;

const CHUNKS_IN_FLIGHT: usize = 4096;

/// A TCP relay to a local port, whose traffic a test can delay, hold up or cut.
pub struct Proxy {
    port: Port,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// New connections go to each of these ports in turn.
    targets: Vec<u16>,
    hold_requests: bool,
    hold_replies: bool,
    delay: Duration,
    /// Connections are numbered from 0, and those below this number no longer pass any traffic.
    silent_before: usize,
    accepted: usize,
    closed: bool,
    sockets: Vec<TcpStream>,
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        let port = Port::reserve();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.number())).unwrap();
        let shared = Arc::<Shared>::default();
        shared.state.lock().unwrap().targets = vec![target];
        let accepting = Arc::clone(&shared);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = accepting.state.lock().unwrap();
                if state.closed {
                    return;
                }
                let target = state.targets[state.accepted % state.targets.len()];
                let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, target)) else {
                    continue;
                };
                let number = state.accepted;
                state.accepted += 1;
                relay(&accepting, number, &client, &server, |state| state.hold_requests);
                relay(&accepting, number, &server, &client, |state| state.hold_replies);
                state.sockets.extend([client, server]);
            }
        });
        Self { port, shared }
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port())
    }

    /// Keeps connections open but lets nothing through, like a partition.
    pub fn hang(&self) {
        self.change(|state| (state.hold_requests, state.hold_replies) = (true, true));
    }

    /// Makes every round trip take this much longer, half of it in each direction.
    pub fn delay(&self, round_trip: Duration) {
        self.change(|state| state.delay = round_trip / 2);
    }

    /// Drops all that the open connections carry from now on, even their closing, like a firewall
    /// that has forgotten them. New connections work.
    pub fn silence(&self) {
        self.change(|state| state.silent_before = state.accepted);
    }

    /// Lets requests through and holds up their replies.
    pub fn hold_replies(&self) {
        self.change(|state| state.hold_replies = true);
    }

    /// Delivers what was held up, and relays as usual.
    pub fn resume(&self) {
        self.change(|state| (state.hold_requests, state.hold_replies) = (false, false));
    }

    /// Sends new connections to another port, as a changed DNS name does.
    pub fn redirect(&self, target: u16) {
        self.spread(&[target]);
    }

    /// Sends new connections to each of these ports in turn, as a load balancer does.
    pub fn spread(&self, targets: &[u16]) {
        self.change(|state| state.targets = targets.to_vec());
    }

    /// Closes the open connections; what was held up on them is lost.
    pub fn sever(&self) {
        self.change(|state| {
            state.sockets.drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)))
        });
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.state.lock().unwrap());
        self.shared.changed.notify_all();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.change(|state| state.closed = true);
        self.sever();
        self.resume();
        // Wakes the accepting thread, so that it ends.
        drop(TcpStream::connect((Ipv4Addr::LOCALHOST, self.port())));
    }
}

fn relay(
    shared: &Arc<Shared>,
    number: usize,
    from: &TcpStream,
    to: &TcpStream,
    held: fn(&State) -> bool,
) {
    let (shared, mut from, mut to) =
        (Arc::clone(shared), from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    // Reading goes on while earlier bytes are on their way, as on a long wire. An empty chunk is
    // the end.
    let (wire, chunks) = mpsc::sync_channel(CHUNKS_IN_FLIGHT);
    thread::spawn(move || {
        let mut buffer = [0; 16 * 1024];
        loop {
            let length = from.read(&mut buffer).unwrap_or(0);
            if wire.send((Instant::now(), buffer[..length].to_vec())).is_err() || length == 0 {
                return;
            }
        }
    });
    thread::spawn(move || {
        for (read_at, chunk) in chunks {
            let delay = shared.state.lock().unwrap().delay;
            thread::sleep(delay.saturating_sub(read_at.elapsed()));
            let state =
                shared.changed.wait_while(shared.state.lock().unwrap(), |state| held(state));
            if number < state.unwrap().silent_before {
                continue;
            }
            if chunk.is_empty() || to.write_all(&chunk).is_err() {
                return drop(to.shutdown(Shutdown::Both));
            }
        }
    });
}
