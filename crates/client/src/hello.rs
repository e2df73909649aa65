//! What a server says of itself in reply to `HELLO`, which no ACL can deny.

use serde::Deserialize;

#[derive(Deserialize)]
pub struct Hello {
    /// `standalone`, `cluster` or `sentinel`.
    pub mode: String,
    /// A Sentinel has none.
    role: Option<String>,
    #[serde(default)]
    modules: Vec<Module>,
}

#[derive(Deserialize)]
struct Module {
    name: String,
    ver: u64,
}

impl Hello {
    pub fn is_primary(&self) -> bool {
        self.role.as_deref() == Some("master")
    }

    pub fn is_replica(&self) -> bool {
        self.role.as_deref() == Some("replica")
    }

    /// The version of its semaphore module, in which 1.2.3 is 10203.
    pub fn module_number(&self) -> Option<u64> {
        self.modules.iter().find(|module| module.name == "semaphore").map(|module| module.ver)
    }

    pub fn module_version(&self) -> Option<String> {
        self.module_number()
            .map(|number| format!("{}.{}.{}", number / 10_000, number / 100 % 100, number % 100))
    }
}
