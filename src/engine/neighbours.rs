//! Tells the authority of replicas, Sentinels and the cluster, and takes its messages to them.

use redis_semaphore_core::authority::{
    Action, Bulletin, Hello, Layout, Message, Position, Replica,
};
use redis_semaphore_core::{Authority, Now};

use super::guards;
use crate::server::{Context, Words};
use crate::text::integer_in;

const HELLO_CHANNEL: &[u8] = b"__sentinel__:hello";

/// A command that the server gives modules no event for. Most come from another server, and say something
/// about this one's role.
pub enum Overheard {
    ResetStat,
    Hello(Hello),
    SentinelConnected,
    Appointed,
    FailoverRequest(Position),
    Bulletin(Bulletin),
}

impl Overheard {
    /// It runs for every command on the server, so the cheapest tests come first.
    pub fn recognise(words: &Words) -> Option<Self> {
        let count = words.count();
        let command = (2..=4).contains(&count).then(|| words.get(0))?;
        let is = |name: &str| command.eq_ignore_ascii_case(name.as_bytes());
        match count {
            2 if is("PING") => Bulletin::parse(words.get(1)).map(Self::Bulletin),
            2 if is("CONFIG") && words.get(1).eq_ignore_ascii_case(b"RESETSTAT") => {
                Some(Self::ResetStat)
            }
            2 if is("SUBSCRIBE") && words.get(1) == HELLO_CHANNEL => Some(Self::SentinelConnected),
            3 if is("PUBLISH") && words.get(1) == HELLO_CHANNEL => {
                Hello::parse(words.get(2)).map(Self::Hello)
            }
            3 if (is("SLAVEOF") || is("REPLICAOF")) && words.get(1).eq_ignore_ascii_case(b"NO") => {
                Some(Self::Appointed)
            }
            4 if is("PSYNC") && words.get(3).eq_ignore_ascii_case(b"FAILOVER") => {
                let stream = str::from_utf8(words.get(1)).ok().filter(|id| id.len() <= 64)?.into();
                // It asks for the byte after its last.
                let offset = integer_in(words.get(2), 0..=i64::MAX)? - 1;
                Some(Self::FailoverRequest(Position { stream, offset }))
            }
            _ => None,
        }
    }

    pub fn tell(self, authority: &mut Authority, now: Now) {
        match self {
            Self::ResetStat => {}
            Self::Hello(hello) => authority.hear_hello(hello, now),
            Self::SentinelConnected => authority.hear_sentinel_connect(),
            Self::Appointed => authority.hear_appointment(now),
            Self::FailoverRequest(at) => authority.hear_failover_request(at),
            Self::Bulletin(bulletin) => {
                let left_ms = if guards::is_on("handover") { bulletin.left_ms } else { 0 };
                authority.hear_bulletin(Bulletin { left_ms, ..bulletin }, now);
            }
        }
    }
}

/// Gives the end of this server's own replication stream.
pub fn look_at_replicas(context: &Context, authority: &mut Authority, now: Now) -> i64 {
    let info = context.server_info(c"replication");
    let replica = |line: &str| {
        let field = |name| line.split(',').find_map(|part| part.strip_prefix(name));
        // A backup tool names no port, and could not be promoted.
        let port =
            field("port=").filter(|&port| port != "0" && field("state=") == Some("online"))?;
        Some(Replica {
            address: format!("{}:{port}", field("ip=")?).into(),
            offset: field("offset=")?.parse().ok()?,
            silent_s: field("lag=")?.parse().ok()?,
        })
    };
    let lines = (0..).map_while(|index| info.text(&format!("slave{index}")));
    let own_offset = info.number("master_repl_offset").unwrap_or(0);
    authority.see_replicas(own_offset, &lines.filter_map(replica).collect::<Vec<_>>(), now);
    own_offset
}

/// The end of this server's own stream.
pub fn own_position(context: &Context) -> Position {
    position(context, "master_replid", "master_repl_offset", 0)
}

/// How much of its old primary's stream a promoted server has.
pub fn inherited_position(context: &Context) -> Position {
    position(context, "master_replid2", "second_repl_offset", 1)
}

fn position(context: &Context, stream: &str, offset: &str, beyond_end: i64) -> Position {
    let info = context.server_info(c"replication");
    let stream = info.text(stream).unwrap_or_default().into();
    Position { stream, offset: info.number(offset).unwrap_or(0) - beyond_end }
}

pub fn read_layout(context: &Context) -> Layout {
    Layout::parse(&context.cluster_nodes().unwrap_or_default())
}

/// A message of a newer version may not be understood.
pub fn decode(payload: &[u8]) -> Option<Message> {
    match postcard::from_bytes(payload).ok()? {
        Message::Grace { .. } if !guards::is_on("slot-grace") || !guards::is_on("handover") => None,
        Message::StoodDown { at, .. } if !guards::is_on("handover") => {
            Some(Message::StoodDown { at, left_ms: 0 })
        }
        message => Some(message),
    }
}

/// Not within a command, or after a write in the same callback: its transaction would take them in.
pub fn carry_out_actions(context: &Context, authority: &mut Authority) {
    let mut actions = authority.take_actions();
    actions.dedup();
    for action in actions {
        match action {
            Action::AskReplicas => _ = context.send_to_replicas(c"REPLCONF", &[b"GETACK", b"*"]),
            Action::TellReplicas { left_ms } => {
                let bulletin = Bulletin { stream: own_position(context).stream, left_ms };
                if !context.send_to_replicas(c"PING", &[bulletin.text().as_bytes()]) {
                    authority.must_tell_replicas();
                }
            }
            Action::Send(node, message) => {
                context.send_message(
                    node.as_deref(),
                    &postcard::to_stdvec(&message).unwrap_or_default(),
                );
            }
        }
    }
}
