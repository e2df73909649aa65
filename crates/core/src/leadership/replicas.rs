//! What the replicas have acknowledged: which writes each has, and until when it followed this server.
//!
//! A replica is *in sync* while long leases wait for it. One that is out of sync could still be promoted,
//! so the replicas prove nothing about this server's role unless that one follows too.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crc::{CRC_32_ISCSI, Crc};
use serde::{Deserialize, Serialize};

use super::timing::{LEASE_US, LONGEST_FAILOVER_US, NEVER, RENEW_US, REPLICA_TIMEOUT_US};

/// One connected replica, as `INFO replication` shows it.
#[derive(Clone, Debug)]
pub struct Replica {
    pub address: Box<str>,
    /// How much of the stream it has acknowledged.
    pub offset: i64,
    /// It is not waiting for a snapshot, or being sent one.
    pub is_online: bool,
}

/// Stands for a replica's address where that could be too long, or hold any character.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddressDigest(pub u32);

impl AddressDigest {
    pub fn of(address: &str) -> Self {
        static CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
        Self(CRC.checksum(address.as_bytes()))
    }
}

/// An address, and a rank by offset among the replicas behind it. Those can't be told apart, but the
/// second best has still acknowledged no more than two of them have.
type ReplicaId = (Box<str>, usize);

/// Stands for a replica that is known to exist, and has not connected in this term.
const UNSEEN: &str = "";

/// More than are ever connected at once, so the count stays above theirs.
const MOST_ADDRESSES: usize = 256;

#[derive(Debug)]
struct ReplicaState {
    is_in_sync: bool,
    is_connected: bool,
    has_acknowledged: bool,
    /// It has all that was written before this time, or was not there to be waited for.
    has_until_us: i64,
    /// It still followed at this time. Its connecting proves nothing, since that may have been held up.
    followed_at_us: i64,
    /// Since when it has left a question unanswered, or been gone.
    silent_since_us: Option<i64>,
}

impl ReplicaState {
    fn acknowledge(&mut self, offset: i64, marks: &Marks, written_at_us: i64, now_us: i64) {
        self.has_acknowledged |= offset > 0;
        let reached = marks.partition_point(|&(_, marked)| marked <= offset);
        if let Some(&(at_us, _)) = marks.range(..reached).next_back() {
            self.has_until_us = self.has_until_us.max(at_us);
            self.followed_at_us = self.followed_at_us.max(at_us);
        }
        if self.silent_since_us.is_some_and(|since_us| self.has_until_us >= since_us) {
            // It has answered the oldest question. If more was written since, that is waited for next.
            let is_behind = self.has_until_us < written_at_us;
            self.silent_since_us = is_behind.then_some(self.has_until_us + 1);
        }
        let has_caught_up =
            self.has_acknowledged && now_us - self.has_until_us < REPLICA_TIMEOUT_US;
        if !self.is_in_sync && has_caught_up {
            self.is_in_sync = true;
            self.silent_since_us = None;
        }
    }
}

/// Each is a time, and an offset that the stream did not reach before it. So a replica that acknowledges
/// the offset still followed at that time, however long its answer was on the way.
type Marks = VecDeque<(i64, i64)>;

#[derive(Debug, Default)]
pub(super) struct Replicas {
    states: BTreeMap<ReplicaId, ReplicaState>,
    /// How many could be promoted. Sentinel forgets none, so one that has left goes on counting.
    count: usize,
    addresses_seen: BTreeSet<Box<str>>,
    /// The addresses that several have shared: how many, and when they were last all connected. One that has
    /// been dropped would take the naming of the others for its own, for as long as it stays a standby.
    shared: BTreeMap<Box<str>, (usize, i64)>,
    marks: Marks,
    written_at_us: i64,
}

/// Questions.
impl Replicas {
    pub fn is_empty(&self) -> bool {
        self.states.is_empty()
    }

    pub fn count(&self) -> usize {
        self.count.max(self.states.len())
    }

    fn in_sync(&self) -> impl Iterator<Item = &ReplicaState> {
        self.states.values().filter(|state| state.is_in_sync)
    }

    pub fn count_in_sync(&self) -> usize {
        self.in_sync().filter(|state| state.is_connected).count()
    }

    /// The addresses of those that are connected, each as often as it has replicas.
    pub fn connected(&self) -> Vec<Box<str>> {
        let connected = self.states.iter().filter(|(_, state)| state.is_connected);
        connected.map(|((address, _), _)| address.clone()).collect()
    }

    /// The addresses whose replicas are all in sync, and have not been silent since before this time.
    pub fn answering_since(&self, since_us: i64) -> Vec<AddressDigest> {
        let answers = |state: &ReplicaState| {
            state.is_in_sync && state.silent_since_us.is_none_or(|silent_us| silent_us >= since_us)
        };
        let all_answer = |address: &str| {
            let behind_it = || self.states.iter().filter(|((other, _), _)| **other == *address);
            self.shared.get(address).is_none_or(|&(count, _)| behind_it().count() >= count)
                && behind_it().all(|(_, state)| answers(state))
        };
        let addresses = self.states.keys().filter(|(it, rank)| *rank == 0 && &**it != UNSEEN);
        addresses.filter(|(it, _)| all_answer(it)).map(|(it, _)| AddressDigest::of(it)).collect()
    }

    /// Whether the replicas at these addresses have all acknowledged some of this term's stream.
    pub fn have_followed(&self, addresses: &[Box<str>]) -> bool {
        addresses.iter().enumerate().all(|(index, address)| {
            let rank = addresses[..index].iter().filter(|earlier| *earlier == address).count();
            self.states.get(&(address.clone(), rank)).is_some_and(|state| state.has_acknowledged)
        })
    }

    /// Every replica in sync has what was written before this time.
    pub fn have_until_us(&self) -> i64 {
        self.in_sync().map(|state| state.has_until_us).min().unwrap_or(i64::MAX)
    }

    /// None of them had been promoted by this time. It is `None` if there are none.
    pub fn proof_us(&self) -> Option<i64> {
        let missing = (self.states.len() < self.count).then_some(NEVER);
        self.states.values().map(|state| state.followed_at_us).chain(missing).min()
    }

    pub fn any_is_silent_since(&self, before_us: i64) -> bool {
        self.in_sync().any(|state| state.silent_since_us.is_some_and(|it| it < before_us))
    }

    /// Whether a connected replica, in sync or out of it, has no recent proof or has yet to answer.
    pub fn are_worth_asking(&self, is_in_sync: bool, needs_proof: bool, now_us: i64) -> bool {
        self.states.values().filter(|it| it.is_connected && it.is_in_sync == is_in_sync).any(
            |state| {
                is_in_sync && state.silent_since_us.is_some()
                    || needs_proof && now_us - state.followed_at_us > RENEW_US
            },
        )
    }
}

/// Changes.
impl Replicas {
    /// Takes in the replicas that are connected now, and how far this server's own stream has come.
    pub fn update(&mut self, own_offset: i64, connected: &[Replica], now_us: i64) {
        self.mark(own_offset + 1, now_us);
        let mut ranked: Vec<_> = connected.iter().collect();
        ranked.sort_unstable_by_key(|replica| (&replica.address, -replica.offset));
        let mut ids = Vec::new();
        for behind_one_address in ranked.chunk_by(|one, other| one.address == other.address) {
            if self.addresses_seen.len() < MOST_ADDRESSES {
                self.addresses_seen.insert(behind_one_address[0].address.clone());
            }
            let (address, count) = (&behind_one_address[0].address, behind_one_address.len());
            if count >= self.shared.get(address).map_or(2, |&(before, _)| before) {
                self.shared.insert(address.clone(), (count, now_us));
            }
            for (rank, replica) in behind_one_address.iter().enumerate() {
                ids.push((replica.address.clone(), rank));
                self.update_one((replica.address.clone(), rank), replica, now_us);
            }
        }
        self.shared.retain(|_, &mut (_, at_us)| now_us - at_us <= LONGEST_FAILOVER_US + LEASE_US);
        // A dead connection may linger beside its replica's new one, so only the addresses are counted.
        self.count = self.count.max(self.addresses_seen.len());
        for (id, state) in &mut self.states {
            if state.is_connected && !ids.contains(id) {
                // It may have been promoted just now, however long it was silent before.
                state.is_connected = false;
                state.silent_since_us = Some(now_us);
            }
        }
        self.states.retain(|_, state| state.is_connected || state.is_in_sync);
    }

    fn update_one(&mut self, id: ReplicaId, replica: &Replica, now_us: i64) {
        // One that was expected is still waited for, though it may first need a snapshot: a failover that is
        // under way could promote it with the data that it has.
        if !self.states.contains_key(&id)
            && let Some(expected) = self.states.first_entry().filter(|it| &*it.key().0 == UNSEEN)
            && let expected = expected.remove()
            && !replica.is_online
        {
            self.states.insert(id.clone(), expected);
        }
        let state = self.states.entry(id).or_insert(ReplicaState {
            is_in_sync: replica.is_online,
            is_connected: true,
            has_acknowledged: false,
            has_until_us: now_us,
            followed_at_us: NEVER,
            silent_since_us: None,
        });
        state.is_connected = true;
        state.acknowledge(replica.offset, &self.marks, self.written_at_us, now_us);
    }

    /// Takes in how far the online replicas have come, and nothing of who is connected.
    pub fn update_offsets(&mut self, online: &mut [Replica], now_us: i64) {
        online.sort_unstable_by_key(|replica| -replica.offset);
        for ((address, rank), state) in &mut self.states {
            if let Some(replica) = online.iter().filter(|it| it.address == *address).nth(*rank) {
                state.acknowledge(replica.offset, &self.marks, self.written_at_us, now_us);
            }
        }
    }

    fn mark(&mut self, offset: i64, now_us: i64) {
        while self.marks.back().is_some_and(|&(_, later)| later >= offset) {
            self.marks.pop_back();
        }
        self.marks.push_back((now_us, offset));
        while self.marks.front().is_some_and(|&(at_us, _)| now_us - at_us > LEASE_US) {
            self.marks.pop_front();
        }
    }

    /// Something was written since the last mark, and the stream has come as far as `own_offset`. An
    /// acknowledgement leaves out the question that it answers, so a mark beyond that would take two.
    pub fn mark_write(&mut self, own_offset: i64, now_us: i64) {
        self.mark(own_offset, now_us);
        self.written_at_us = now_us;
    }

    /// The replicas are asked to acknowledge, just after a mark.
    pub fn ask(&mut self, now_us: i64) {
        for state in self.states.values_mut() {
            state.silent_since_us.get_or_insert(now_us);
        }
    }

    /// It was this server that did not listen.
    pub fn forgive_silence(&mut self) {
        self.states.values_mut().for_each(|state| state.silent_since_us = None);
    }

    /// There are this many. Any that are news and have yet to connect are waited for, as silent ones are.
    pub fn expect(&mut self, count: usize, now_us: i64) {
        for rank in self.count()..count {
            let state = ReplicaState {
                is_in_sync: true,
                is_connected: false,
                has_acknowledged: false,
                has_until_us: NEVER,
                followed_at_us: NEVER,
                silent_since_us: Some(now_us),
            };
            self.states.insert((UNSEEN.into(), rank), state);
        }
        self.count = count;
        self.addresses_seen.clear();
    }

    /// The old primary could be promoted again too, but has had its fault, and so is not waited for.
    pub fn expect_after_promotion(&mut self, siblings: usize, now_us: i64) {
        self.expect(siblings, now_us);
        self.count += 1;
    }

    /// Those that have yet to connect still count, but are not waited for.
    pub fn stop_expecting(&mut self) {
        self.states.retain(|(address, _), _| &**address != UNSEEN);
    }

    /// Stops waiting for those that have been silent since before this time.
    pub fn drop_from_sync(&mut self, before_us: i64) {
        self.states.retain(|_, state| {
            state.is_in_sync &= state.silent_since_us.is_none_or(|since_us| since_us >= before_us);
            state.is_connected || state.is_in_sync
        });
    }

    /// Nothing is going to promote those that have left.
    pub fn forget_missing(&mut self) {
        self.count = 0;
        self.addresses_seen.clear();
    }
}
