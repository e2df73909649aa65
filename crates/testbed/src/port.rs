use std::net::{Ipv4Addr, TcpListener, UdpSocket};

/// A free TCP port that stays ours while a server on it restarts.
///
/// It lies below the kernel's ephemeral range, so no outgoing connection takes it, and a UDP
/// socket of the same number keeps other tests away, in any process.
#[derive(Debug)]
pub struct Port {
    number: u16,
    _claim: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        (0..1000)
            .find_map(|_| Self::claim(rand::random_range(12_000..32_000)))
            .expect("no free port")
    }

    fn claim(number: u16) -> Option<Self> {
        let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        Some(Self { number, _claim: claim })
    }

    pub fn number(&self) -> u16 {
        self.number
    }
}
