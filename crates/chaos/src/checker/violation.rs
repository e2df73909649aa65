use crate::fault::Fault;
use crate::history::{FinalState, Micros};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("{name}: {held} permits of {limit} were held at {at}, by {owners:?}")]
    Excess { name: String, limit: i64, held: i64, at: Micros, owners: Vec<String> },
    #[error("{name}: group {group} held {held} permits of {limit} at {at}, by {owners:?}")]
    GroupExcess { name: String, group: u8, limit: i64, held: i64, at: Micros, owners: Vec<String> },
    #[error("{name}: slot {slot} was held at {at} by {owners:?}")]
    SharedSlot { name: String, slot: i64, at: Micros, owners: Vec<String> },
    #[error("{name}: token {token} was issued twice")]
    RepeatedToken { name: String, token: i64 },
    #[error("{name}: token {later} was issued after {earlier}")]
    FallingToken { name: String, earlier: i64, later: i64 },
    #[error("{name}: not free after the clients stopped: {final_state:?}")]
    NotFree { name: String, final_state: Option<FinalState> },
    #[error("{name}: no grant followed the {fault:?} at {at}")]
    NoProgress { name: String, fault: Fault, at: Micros },
    #[error("{name}: grants paused for {paused_ms} ms in the {fault:?} at {at}")]
    Pause { name: String, paused_ms: i64, fault: Fault, at: Micros },
    #[error("{name}: the lease was lost in the {fault:?} at {at}")]
    LostLease { name: String, fault: Fault, at: Micros },
    #[error("unexpected reply: {0}")]
    Unexpected(String),
    #[error("the run broke off: {0}")]
    BrokeOff(String),
}
