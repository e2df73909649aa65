//! What the keeper watches besides the lease: its signals, and whether the front still lives.

use std::{io, thread};

use nix::sys::prctl::{set_name, set_pdeathsig};
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getppid};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::descendants;
use super::heritage::Heritage;
use super::signals::{Event, PARENT_DIED, Signals};

pub struct Watcher {
    front: Pid,
    events: UnboundedReceiver<Event>,
}

impl Watcher {
    pub fn start(front: Pid) -> io::Result<Self> {
        let (signals, (sender, events)) = (Signals::block()?, unbounded_channel());
        set_name(c"sem-keeper")?;
        set_pdeathsig(PARENT_DIED)?;
        descendants::adopt_orphans()?;
        thread::spawn(
            move || while signals.next().is_ok_and(|event| sender.send(event).is_ok()) {},
        );
        Ok(Self { front, events })
    }

    pub async fn next(&mut self) -> Event {
        self.events.recv().await.expect("signals can be read")
    }

    pub fn is_front(&self, process: Pid) -> bool {
        process == self.front
    }

    pub fn front_is_gone(&self) -> bool {
        getppid() != self.front
    }

    /// The next signal that would end a process without a handler.
    pub async fn interruption(&mut self) -> Signal {
        while !self.front_is_gone() {
            match self.next().await {
                Event::Signal { signal, .. } if !Heritage::callers().ignores(signal) => {
                    return signal;
                }
                _ => {}
            }
        }
        Signal::SIGKILL
    }
}
