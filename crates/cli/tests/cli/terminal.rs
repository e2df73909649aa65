//! `redis-sem` as typed into an interactive shell.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use testbed::{Server, wait_until};

use crate::support::*;

const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";

struct Terminal {
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
    shell: Child,
}

impl Terminal {
    /// A shell in which `$SEM` is the binary.
    fn open(server: &Server) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        let device = || ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let shell = with_default_signals("setsid")
            .args(["--ctty", "bash", "--norc", "--noediting", "+o", "history", "-i"])
            .envs([
                ("SEM", BINARY),
                ("REDIS_URL", &server.url()),
                ("PS1", "ready> "),
                ("LC_ALL", "C"),
            ])
            .stdin(device())
            .stdout(device())
            .stderr(device())
            .spawn()
            .unwrap();
        let screen = Arc::<Mutex<Vec<u8>>>::default();
        let (mut output, shown) = (keyboard.try_clone().unwrap(), Arc::clone(&screen));
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                shown.lock().unwrap().extend(&buffer[..length]);
            }
        });
        let terminal = Self { keyboard, screen, shell };
        terminal.expect("ready> ");
        terminal.press("stty -echo tostop\n");
        terminal.expect("ready> ");
        terminal
    }

    fn press(&self, keys: &str) {
        (&self.keyboard).write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for this text, and returns what came since the last call, up to its end.
    #[track_caller]
    fn expect(&self, text: &str) -> String {
        let end = || {
            let screen = self.screen.lock().unwrap();
            Some(
                screen.windows(text.len()).position(|shown| shown == text.as_bytes())? + text.len(),
            )
        };
        wait_until(&format!("the terminal shows {text:?}"), || end().is_some());
        let end = end().unwrap();
        String::from_utf8(self.screen.lock().unwrap().drain(..end).collect()).unwrap()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("on the screen: {}", self.screen.lock().unwrap().escape_ascii());
        }
        self.shell.kill().unwrap();
        self.shell.wait().unwrap();
    }
}

#[test]
fn a_waiter_sees_its_place_and_then_the_command_has_the_terminal() {
    let server = Server::start();
    occupy(&server);
    let ahead = server.park(format!("SEM.ACQUIRE {NAME} LIMIT 1 BLOCK 0"));
    let terminal = Terminal::open(&server);
    let script = "test -t 0 -a -t 2 && echo name? && read name </dev/tty && echo hello $name";
    terminal.press(&format!("\"$SEM\" run {NAME} -- sh -c '{script}' | cat\n"));
    terminal.expect("place 2 of 2, 1 of 1 in use");
    drop(ahead);
    terminal.expect("place 1 of 1");
    vacate(&server);
    terminal.expect("\r\x1b[Kname?");
    terminal.press("Ada\n");
    terminal.expect("hello Ada");
}

#[test]
fn ctrl_c_ends_a_wait_or_a_command_and_the_loop_around_it() {
    let server = Server::start();
    occupy(&server);
    let terminal = Terminal::open(&server);
    let looped = format!(
        "for round in 1 2; do \"$SEM\" run {NAME} -- sh -c 'echo started; exec sleep 100'; done\n"
    );
    terminal.press(&looped);
    terminal.expect("place 1 of 1");
    terminal.press(CTRL_C);
    terminal.expect("ready> ");
    assert_eq!(status(&server)["waiters"], 0);

    vacate(&server);
    terminal.press(&looped);
    terminal.expect("started");
    terminal.press(CTRL_C);
    terminal.expect("ready> ");
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn ctrl_c_ends_the_workers_of_a_script_that_traps_it() {
    let server = Server::start();
    let terminal = Terminal::open(&server);
    // A shell's background jobs ignore Ctrl-C.
    let script =
        "trap \"exit 130\" INT; sh -c \"echo worker \\$\\$ started; exec sleep 60\" & wait";
    terminal.press(&format!("\"$SEM\" run {NAME} -- sh -c '{script}'\n"));
    terminal.expect("worker ");
    let worker = terminal.expect(" started").replace(" started", "").parse().unwrap();
    terminal.press(CTRL_C);
    terminal.expect("ready> ");
    assert!(all_gone(&[Pid::from_raw(worker).unwrap()]));
}

#[test]
fn ctrl_c_is_not_delivered_twice() {
    let server = Server::start();
    let terminal = Terminal::open(&server);
    // Outside the terminal's group, the command gets only what is forwarded. That happens in
    // order, so an INT would arrive before the USR1.
    let script = "trap \"echo forwarded\" INT; trap exit USR1; \
        echo launcher $(cut -d\" \" -f4 /proc/$PPID/stat) started; while :; do sleep 0.05; done";
    terminal.press(&format!("stty echo; \"$SEM\" run {NAME} -- setsid sh -c '{script}'\n"));
    terminal.expect("launcher ");
    let launcher = terminal.expect(" started").replace(" started", "").parse().unwrap();
    terminal.press(CTRL_C);
    terminal.expect("^C");
    kill_process(Pid::from_raw(launcher).unwrap(), Signal::USR1).unwrap();
    assert!(!terminal.expect("ready> ").contains("forwarded"));
}

#[test]
fn a_suspended_job_keeps_its_lease() {
    let server = Server::start();
    let terminal = Terminal::open(&server);
    terminal.press(&format!("\"$SEM\" run {NAME} --ttl 4s -- sh -c '{UNTIL_TOLD}'\n"));
    terminal.expect("started");
    terminal.press(CTRL_Z);
    terminal.expect("Stopped");
    outlast_the_lease(&server);
    terminal.press("fg; echo status $?\ngo\n");
    terminal.expect("status 0");
}

#[test]
fn a_loss_is_reported_on_the_terminal() {
    let server = Server::start();
    let terminal = Terminal::open(&server);
    terminal
        .press(&format!("\"$SEM\" run {NAME} --ttl 3s -- sh -c '{UNTIL_TOLD}'; echo status $?\n"));
    terminal.expect("started");
    output(&server.url(), &format!("reset {NAME}"));
    assert!(terminal.expect("status 76").contains("the lease was lost"));
}

#[test]
fn watch_redraws_the_screen() {
    let server = Server::start();
    let terminal = Terminal::open(&server);
    terminal.press(&format!("\"$SEM\" status {NAME} --watch\n"));
    terminal.expect("0 in use");
    occupy(&server);
    terminal.expect("\x1b[H\x1b[J{jobs}: 1 of 1 in use");
    terminal.press(CTRL_C);
    terminal.expect("ready> ");
}

#[test]
fn a_suspended_job_ends_with_its_shell() {
    let server = Server::start();
    let mut terminal = Terminal::open(&server);
    let job = format!("\"$SEM\" run {NAME} --ttl 10m -- sh -c 'echo started; exec sleep 100'");
    terminal.press(&format!("{job}\n"));
    terminal.expect("started");
    terminal.press(CTRL_Z);
    terminal.expect("Stopped");
    assert_eq!(status(&server)["holders"], 1);
    terminal.shell.kill().unwrap();
    wait_until("the lease is released", || status(&server)["holders"] == 0);
}

#[test]
fn a_quiet_waiter_shows_nothing() {
    let server = Server::start();
    occupy(&server);
    let terminal = Terminal::open(&server);
    terminal.press(&format!("\"$SEM\" run {NAME} --quiet --timeout 1s -- true; echo status $?\n"));
    assert_eq!(terminal.expect("status 75"), "status 75");
}
