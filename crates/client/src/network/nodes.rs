//! The servers that a client has talked to, by address.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use redis::ConnectionAddr;

use super::endpoint::{Access, Endpoint};
use super::node::Node;
use super::settings::Settings;

pub struct Nodes {
    pub settings: Settings,
    by_address: Mutex<HashMap<String, Arc<Node>>>,
}

impl Nodes {
    pub fn new(settings: Settings) -> Self {
        Self { settings, by_address: Mutex::default() }
    }

    /// A server that holds data.
    pub fn at(&self, address: &ConnectionAddr) -> Arc<Node> {
        self.with_access(address, &self.settings.access)
    }

    pub fn with_access(&self, address: &ConnectionAddr, access: &Arc<Access>) -> Arc<Node> {
        let mut nodes = self.by_address.lock().unwrap();
        Arc::clone(nodes.entry(address.to_string()).or_insert_with(|| {
            Arc::new(Node::new(Endpoint { address: address.clone(), access: Arc::clone(access) }))
        }))
    }
}
