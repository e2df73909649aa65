//! The servers that a client has talked to, by address.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use redis::{ConnectionAddr, RedisConnectionInfo};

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
        self.with_login(address, self.settings.template.redis_settings())
    }

    pub fn with_login(&self, address: &ConnectionAddr, login: &RedisConnectionInfo) -> Arc<Node> {
        let mut nodes = self.by_address.lock().unwrap();
        Arc::clone(nodes.entry(address.to_string()).or_insert_with(|| {
            let info = self.settings.template.clone().set_addr(address.clone());
            // Naming the redis crate to the server would cost each connection a round trip.
            Arc::new(Node::new(info.set_redis_settings(login.clone().set_skip_set_lib_name())))
        }))
    }
}
