//! The servers that a client has talked to, by address.

use std::sync::{Arc, Mutex};

use redis::ConnectionAddr;

use super::endpoint::{Access, Endpoint};
use super::node::Node;
use super::settings::Settings;

pub struct Nodes {
    pub settings: Settings,
    known: Mutex<Vec<Arc<Node>>>,
}

impl Nodes {
    pub fn new(settings: Settings) -> Self {
        Self { settings, known: Mutex::default() }
    }

    /// A server that holds data.
    pub fn at(&self, address: &ConnectionAddr) -> Arc<Node> {
        self.with_access(address, &self.settings.access)
    }

    pub fn with_access(&self, address: &ConnectionAddr, access: &Arc<Access>) -> Arc<Node> {
        let mut nodes = self.known.lock().unwrap();
        if let Some(node) = nodes.iter().find(|node| node.address() == address) {
            return Arc::clone(node);
        }
        let endpoint = Endpoint { address: address.clone(), access: Arc::clone(access) };
        let node = Arc::new(Node::new(endpoint));
        nodes.push(Arc::clone(&node));
        node
    }
}
