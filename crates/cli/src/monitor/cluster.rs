//! Reads `CLUSTER NODES`.

use std::ops::RangeInclusive;

use redis_semaphore_client::slot_of;

pub const SLOTS: usize = 16_384;

/// What one node knows of its cluster.
#[derive(Debug, Default)]
pub struct ClusterView {
    slots: Vec<RangeInclusive<u16>>,
    /// The slots that it is sending or receiving key by key.
    pub moving: Vec<u16>,
    /// The nodes that it knows, and how many of them it is still greeting.
    pub known: usize,
    pub handshakes: usize,
}

impl ClusterView {
    pub fn read(text: &str) -> Self {
        let mut view = Self::default();
        for line in text.lines() {
            let mut fields = line.split(' ');
            let Some(flags) = fields.nth(2) else { continue };
            view.known += 1;
            view.handshakes += usize::from(flags.contains("handshake"));
            for slots in fields.skip(5).filter(|_| flags.contains("myself")) {
                let (first, last) = slots.split_once('-').unwrap_or((slots, slots));
                match (first.strip_prefix('['), first.parse(), last.parse()) {
                    (Some(moving), ..) => view.moving.extend(moving.parse::<u16>()),
                    (None, Ok(first), Ok(last)) => view.slots.push(first..=last),
                    _ => {}
                }
            }
        }
        view
    }

    pub fn own_slots(&self) -> impl Iterator<Item = u16> {
        self.slots.iter().cloned().flatten()
    }

    /// A name that starts with the prefix and is served by this node.
    pub fn own_name(&self, prefix: &str) -> Option<String> {
        let is_own =
            |slot| self.slots.iter().any(|own| own.contains(&slot)) && !self.moving.contains(&slot);
        // The numbers below this one reach every slot.
        let tags = (0..110_000).take_while(|_| !self.slots.is_empty());
        tags.map(|tag| format!("{prefix}{{{tag}}}")).find(|name| is_own(slot_of(name.as_bytes())))
    }
}
