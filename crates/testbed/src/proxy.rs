use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use crate::Port;

/// A TCP relay to a local port, whose traffic a test can hold up or cut.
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
    hold_requests: bool,
    hold_replies: bool,
    closed: bool,
    sockets: Vec<TcpStream>,
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        let port = Port::reserve();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.number())).unwrap();
        let shared = Arc::<Shared>::default();
        let accepting = Arc::clone(&shared);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = accepting.state.lock().unwrap();
                if state.closed {
                    return;
                }
                let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, target)) else {
                    continue;
                };
                relay(&accepting, &client, &server, |state| state.hold_requests);
                relay(&accepting, &server, &client, |state| state.hold_replies);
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

    /// Lets requests through and holds up their replies.
    pub fn hold_replies(&self) {
        self.change(|state| state.hold_replies = true);
    }

    /// Delivers what was held up, and relays as usual.
    pub fn resume(&self) {
        self.change(|state| (state.hold_requests, state.hold_replies) = (false, false));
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

fn relay(shared: &Arc<Shared>, from: &TcpStream, to: &TcpStream, held: fn(&State) -> bool) {
    let (shared, mut from, mut to) =
        (Arc::clone(shared), from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 16 * 1024];
        loop {
            let length = from.read(&mut buffer).unwrap_or(0);
            drop(shared.changed.wait_while(shared.state.lock().unwrap(), |state| held(state)));
            if length == 0 || to.write_all(&buffer[..length]).is_err() {
                return drop(to.shutdown(Shutdown::Both));
            }
        }
    });
}
