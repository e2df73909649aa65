//! A semaphore's three keys, as the core's [`Store`].

mod format;
mod name;

use std::cell::OnceCell;
use std::ops::ControlFlow;
use std::ptr;
use std::sync::PoisonError;

use redis_semaphore_core::{
    self as core, Error, FOREVER, GroupState, Owners, Record, SlotWord, Store, Summary, Token,
    UnixMs,
};

pub use name::{FENCING_SUFFIX, KeyNames, Namer, OWNERS_SUFFIX};

use crate::server::{Context, Key, KeyKind, Mode, Str};
use crate::text::integer;

/// Up to this many owners, walking them is quicker than calling `ZCOUNT`.
const FEW_OWNERS: i64 = 16;

pub struct Keys<'a> {
    context: &'a Context,
    name: &'a KeyNames,
    mode: Mode,
    owners: Key<'a>,
    details: Key<'a>,
    /// Opened on demand: most releases and refreshes do without it.
    fencing: OnceCell<Key<'a>>,
    strings: OwnerStrings<'a>,
    /// The fencing key's value, once it has been read.
    token: Option<Token>,
}

/// The server's strings for the owner in hand, made once although the rules name it many times.
struct OwnerStrings<'a> {
    /// The command's own string, known by the address of its bytes.
    argument: Option<(&'a Str, &'a [u8])>,
    member: Option<Str>,
    field: Option<Str>,
}

impl OwnerStrings<'_> {
    #[inline(always)]
    fn member(&mut self, owner: &[u8]) -> &Str {
        if let Some((argument, _)) = self.argument.filter(|&(_, bytes)| ptr::eq(bytes, owner)) {
            return argument;
        }
        self.member.take_if(|member| member.bytes() != owner);
        self.member.get_or_insert_with(|| Str::new(owner))
    }

    #[inline(always)]
    fn field(&mut self, owner: &[u8]) -> &Str {
        self.field.take_if(|field| field.bytes()[format::RECORD_PREFIX.len()..] != *owner);
        self.field.get_or_insert_with(|| Str::joined(format::RECORD_PREFIX, owner))
    }
}

impl<'a> Keys<'a> {
    #[inline(always)]
    pub fn open(
        context: &'a Context,
        name: &'a KeyNames,
        owner: Option<&'a Str>,
        mode: Mode,
    ) -> Self {
        Self {
            context,
            name,
            mode,
            owners: Key::open(context, &name.owners, mode),
            details: Key::open(context, &name.details, mode),
            fencing: OnceCell::new(),
            strings: OwnerStrings {
                argument: owner.map(|owner| (owner, owner.bytes())),
                member: None,
                field: None,
            },
            token: None,
        }
    }

    fn have_their_types(&self) -> bool {
        let suits = |key: &Key, kind| key.kind() == kind || key.kind() == KeyKind::Missing;
        suits(&self.owners, KeyKind::SortedSet)
            && match self.details.kind() {
                KeyKind::Missing => suits(self.fencing(), KeyKind::String),
                kind => kind == KeyKind::Hash,
            }
    }

    pub fn are_modified(&self) -> bool {
        self.owners.is_modified()
            || self.details.is_modified()
            || self.fencing.get().is_some_and(Key::is_modified)
    }

    fn fencing(&self) -> &Key<'a> {
        self.fencing.get_or_init(|| Key::open(self.context, &self.name.fencing, self.mode))
    }

    fn fencing_mut(&mut self) -> &mut Key<'a> {
        self.fencing();
        self.fencing.get_mut().expect("it has just been opened")
    }

    fn key(&self, key: core::Key) -> &Key<'a> {
        match key {
            core::Key::Owners => &self.owners,
            core::Key::Details => &self.details,
            core::Key::Fencing => self.fencing(),
        }
    }

    fn key_mut(&mut self, key: core::Key) -> &mut Key<'a> {
        match key {
            core::Key::Owners => &mut self.owners,
            core::Key::Details => &mut self.details,
            core::Key::Fencing => self.fencing_mut(),
        }
    }

    fn each_owner(&self, which: Owners, visit: impl FnMut(&[u8], f64) -> ControlFlow<()>) {
        match which {
            Owners::Lapsed(now) => self.owners.each_member(None, now as f64, visit),
            Owners::Live(now) => self.owners.each_member(Some(now as f64), f64::INFINITY, visit),
        }
    }
}

/// Another program's score may be a fraction, negative or infinite.
pub fn expiry_of(score: f64) -> UnixMs {
    (score.ceil() as UnixMs).clamp(0, FOREVER)
}

fn owner_and_record(field: &[u8], text: &[u8]) -> Option<(Vec<u8>, Record)> {
    let owner = field.strip_prefix(format::RECORD_PREFIX)?;
    Some((owner.to_vec(), format::read_record(text).unwrap_or_default()))
}

impl Store for Keys<'_> {
    fn owner_count(&self) -> i64 {
        self.owners.length()
    }

    fn live_count(&mut self, now: UnixMs) -> i64 {
        let stored = self.owner_count();
        if self.first_expiry().is_none_or(|first| first > now) {
            return stored;
        }
        let counted = if stored > FEW_OWNERS { self.owners.count_above(now) } else { None };
        counted.unwrap_or_else(|| {
            let mut live = 0;
            self.each_owner(Owners::Live(now), |_, _| {
                live += 1;
                ControlFlow::Continue(())
            });
            live
        })
    }

    fn owners(&mut self, which: Owners, most: usize) -> Vec<(Vec<u8>, UnixMs)> {
        let mut found = Vec::new();
        self.each_owner(which, |owner, score| {
            found.push((owner.to_vec(), expiry_of(score)));
            if found.len() < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        found
    }

    fn first_expiry(&mut self) -> Option<UnixMs> {
        self.owners.lowest_score().map(expiry_of)
    }

    fn last_expiry(&mut self) -> Option<UnixMs> {
        self.owners.highest_score().map(expiry_of)
    }

    fn expiry(&mut self, owner: &[u8]) -> Option<UnixMs> {
        if !self.exists(core::Key::Owners) {
            return None;
        }
        self.owners.score(self.strings.member(owner)).map(expiry_of)
    }

    fn put_owner(&mut self, owner: &[u8], expires_at: UnixMs) {
        self.owners.add_member(self.strings.member(owner), expires_at);
    }

    fn move_owner(&mut self, owner: &[u8], from: UnixMs, expires_at: UnixMs) {
        self.owners.change_score(self.strings.member(owner), from, expires_at);
    }

    fn remove_owner(&mut self, owner: &[u8]) {
        self.owners.remove_member(self.strings.member(owner));
    }

    fn field_count(&self) -> i64 {
        self.details.length()
    }

    #[inline(always)]
    fn summary(&mut self) -> Result<Option<Summary>, Error> {
        if !self.have_their_types() {
            return Err(Error::WrongType);
        }
        if !self.exists(core::Key::Details) {
            return Ok(None);
        }
        let text = self.details.field(&self.name.common.summary_field).ok_or(Error::WrongType)?;
        let (text, mut last) =
            (text.bytes(), self.name.last_summary.lock().unwrap_or_else(PoisonError::into_inner));
        if last.as_ref().is_none_or(|(last_text, _)| **last_text != *text) {
            let summary = format::read_summary(text)?;
            *last = Some((text.into(), summary));
        }
        Ok(last.as_ref().map(|(_, summary)| *summary))
    }

    fn put_summary(&mut self, summary: &Summary) {
        self.details
            .set_field(&self.name.common.summary_field, &Str::new(&format::write_summary(summary)));
    }

    fn record(&mut self, owner: &[u8]) -> Record {
        let text = self.details.field(self.strings.field(owner));
        text.and_then(|text| format::read_record(text.bytes())).unwrap_or_default()
    }

    fn records(&mut self) -> Vec<(Vec<u8>, Record)> {
        let mut records = Vec::new();
        self.details.each_field(|field, text| records.extend(owner_and_record(field, text)));
        records
    }

    fn scan_records(&mut self, cursor: u64) -> (Vec<(Vec<u8>, Record)>, u64) {
        let mut records = Vec::new();
        let visit = |field: &[u8], text: &[u8]| records.extend(owner_and_record(field, text));
        let cursor = self.details.scan_fields(cursor, core::BATCH, visit);
        (records, cursor)
    }

    fn put_record(&mut self, owner: &[u8], record: &Record) {
        self.details.set_field(self.strings.field(owner), &Str::new(&format::write_record(record)));
    }

    fn remove_record(&mut self, owner: &[u8]) {
        if self.exists(core::Key::Details) {
            self.details.remove_field(self.strings.field(owner));
        }
    }

    fn group(&mut self, id: &[u8]) -> GroupState {
        let text = self.details.field(&Str::joined(format::GROUP_PREFIX, id));
        text.and_then(|text| format::read_group(text.bytes())).unwrap_or_default()
    }

    fn put_group(&mut self, id: &[u8], state: GroupState) {
        let field = Str::joined(format::GROUP_PREFIX, id);
        if state != GroupState::default() {
            self.details.set_field(&field, &Str::new(&format::write_group(state)));
        } else if self.exists(core::Key::Details) {
            self.details.remove_field(&field);
        }
    }

    fn slot_word(&mut self, word: SlotWord) -> u64 {
        let text = self.details.field(&Str::new(&format::slot_field(word)));
        text.and_then(|text| integer(text.bytes())).unwrap_or(0).cast_unsigned()
    }

    fn put_slot_word(&mut self, word: SlotWord, bits: u64) {
        let field = Str::new(&format::slot_field(word));
        match bits.cast_signed() {
            0 => self.details.remove_field(&field),
            bits => self
                .details
                .set_field(&field, &Str::new(itoa::Buffer::new().format(bits).as_bytes())),
        }
    }

    fn last_token(&mut self) -> Result<Option<Token>, Error> {
        if self.token.is_some() {
            return Ok(self.token);
        }
        let key = self.fencing_mut();
        let digits = match key.kind() {
            KeyKind::Missing => return Ok(None),
            // The length goes first, so that a huge value costs nothing.
            KeyKind::String if key.length() <= 20 => key.string(),
            KeyKind::String => None,
            _ => return Err(Error::WrongType),
        };
        self.token = digits.and_then(integer).filter(|&token| token <= core::MAX_TOKEN);
        self.token.map(Some).ok_or(Error::BadFencingValue)
    }

    fn put_token(&mut self, token: Token) {
        self.token = Some(token);
        let keep_ttl = &self.name.common.keep_ttl;
        self.fencing_mut().set_string(itoa::Buffer::new().format(token).as_bytes(), keep_ttl);
    }

    fn exists(&self, key: core::Key) -> bool {
        match key {
            // Anything else at that name is not ours to give a deadline.
            core::Key::Fencing => self.fencing().kind() == KeyKind::String,
            _ => self.key(key).kind() != KeyKind::Missing,
        }
    }

    fn deadline(&self, key: core::Key) -> Option<UnixMs> {
        self.key(key).deadline()
    }

    fn set_deadline(&mut self, key: core::Key, deadline: Option<UnixMs>) {
        self.key_mut(key).set_deadline(deadline);
    }

    fn delete(&mut self, key: core::Key) {
        self.token = None;
        if self.exists(key) {
            self.key_mut(key).unlink();
        }
    }
}
