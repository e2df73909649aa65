//! A semaphore's three keys, as the core's [`Store`].

mod format;
mod name;

use std::cell::OnceCell;
use std::ops::ControlFlow;
use std::sync::Arc;

use redis_semaphore_core::protocol::integer;
use redis_semaphore_core::{
    self as core, Access, Details, Error, FOREVER, GroupId, GroupState, Owner, Owners, SlotWord,
    Store, Summary, Token, UnixMs, Window,
};

pub use name::{KeyNames, Namer, OWNERS_SUFFIX, semaphore_with_suffixed_key, semaphores_with_key};

use crate::server::{Context, Key, KeyKind, Str};

/// Up to this many owners, walking them is quicker than calling `ZCOUNT`.
const FEW_OWNERS: i64 = 16;
/// From this many owners on, searching the keys as flat lists costs more than the memory of tables is worth.
const MANY_OWNERS: i64 = 32;

pub struct Keys<'a> {
    context: &'a Context,
    names: Arc<KeyNames>,
    access: Access,
    owners: Key<'a>,
    hash: Key<'a>,
    /// Opened on demand: most releases and refreshes do without it.
    fencing: OnceCell<Key<'a>>,
    strings: OwnerStrings,
    /// The fencing key's value, once it has been read.
    token: Option<Token>,
}

/// The server's strings for the owner in hand, made once although the rules name it many times.
#[derive(Default)]
struct OwnerStrings {
    member: Option<Str>,
    field: Option<Str>,
}

impl OwnerStrings {
    #[inline(always)]
    fn member(&mut self, owner: &[u8]) -> &Str {
        self.member.take_if(|member| member.bytes() != owner);
        self.member.get_or_insert_with(|| Str::new(owner))
    }

    #[inline(always)]
    fn field(&mut self, owner: &[u8]) -> &Str {
        self.field.take_if(|field| field.bytes()[format::DETAILS_PREFIX.len()..] != *owner);
        self.field.get_or_insert_with(|| Str::joined(format::DETAILS_PREFIX, owner))
    }
}

impl<'a> Keys<'a> {
    #[inline(always)]
    pub fn open(context: &'a Context, names: Arc<KeyNames>, access: Access) -> Self {
        Self {
            context,
            access,
            owners: Key::open(context, &names.owners, access),
            hash: Key::open(context, &names.hash, access),
            names,
            fencing: OnceCell::new(),
            strings: OwnerStrings::default(),
            token: None,
        }
    }

    /// The server keeps a sorted set as a flat list up to 128 entries, and a hash up to 512, unless an entry is
    /// long. No call tells a module the encoding, and a reload flattens the keys again, so this is repeated.
    #[cold]
    fn make_tables(&mut self) {
        let longer_than_any_owner = Str::new(&[b'-'; 600]);
        self.owners.pass_member(&longer_than_any_owner);
        if self.hash.kind() == KeyKind::Hash {
            self.hash.pass_field(&longer_than_any_owner);
        }
    }

    fn have_their_types(&self) -> bool {
        let suits = |key: &Key, kind| key.kind() == kind || key.kind() == KeyKind::Missing;
        suits(&self.owners, KeyKind::SortedSet)
            && match self.hash.kind() {
                KeyKind::Missing => suits(self.fencing(), KeyKind::String),
                kind => kind == KeyKind::Hash,
            }
    }

    fn fencing(&self) -> &Key<'a> {
        self.fencing.get_or_init(|| Key::open(self.context, &self.names.fencing, self.access))
    }

    fn fencing_mut(&mut self) -> &mut Key<'a> {
        self.fencing();
        self.fencing.get_mut().expect("it has just been opened")
    }

    fn key(&self, key: core::Key) -> &Key<'a> {
        match key {
            core::Key::Owners => &self.owners,
            core::Key::Hash => &self.hash,
            core::Key::Fencing => self.fencing(),
        }
    }

    fn key_mut(&mut self, key: core::Key) -> &mut Key<'a> {
        match key {
            core::Key::Owners => &mut self.owners,
            core::Key::Hash => &mut self.hash,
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
fn expiry_of(score: f64) -> UnixMs {
    (score.ceil() as UnixMs).clamp(0, FOREVER)
}

/// The latest expiry in a semaphore's sorted set, in the selected database.
pub fn last_expiry(context: &Context, name: &[u8]) -> Option<UnixMs> {
    let owners = Key::open(context, &Str::joined(name, OWNERS_SUFFIX), Access::Peek);
    (owners.kind() == KeyKind::SortedSet).then(|| owners.highest_score())?.map(expiry_of)
}

fn owner_and_details(field: &[u8], text: &[u8]) -> Option<(Owner, Details)> {
    let owner = field.strip_prefix(format::DETAILS_PREFIX)?;
    Some((owner.into(), format::read_details(text).unwrap_or_default()))
}

fn window_field(group: Option<&[u8]>) -> Str {
    group
        .map_or_else(|| Str::new(format::WINDOW_FIELD), |id| Str::joined(format::WINDOW_PREFIX, id))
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

    fn owners(&mut self, which: Owners, most: usize) -> Vec<(Owner, UnixMs)> {
        let mut found = Vec::new();
        self.each_owner(which, |owner, score| {
            found.push((owner.into(), expiry_of(score)));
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
        self.hash.length()
    }

    #[inline(always)]
    fn summary(&mut self) -> Result<Option<Summary>, Error> {
        if !self.have_their_types() {
            return Err(Error::WrongType);
        }
        if !self.exists(core::Key::Hash) {
            return Ok(None);
        }
        let text = self.hash.field(&self.names.common.summary_field).ok_or(Error::WrongType)?;
        format::read_summary(text.bytes()).map(Some)
    }

    fn put_summary(&mut self, summary: &Summary) {
        self.hash.set_field(
            &self.names.common.summary_field,
            &Str::new(&format::write_summary(summary)),
        );
    }

    fn details(&mut self, owner: &[u8]) -> Details {
        let text = self.hash.field(self.strings.field(owner));
        text.and_then(|text| format::read_details(text.bytes())).unwrap_or_default()
    }

    fn all_details(&mut self) -> Vec<(Owner, Details)> {
        let mut all = Vec::new();
        self.hash.each_field(|field, text| all.extend(owner_and_details(field, text)));
        all
    }

    fn scan_details(&mut self, cursor: u64) -> (Vec<(Owner, Details)>, u64) {
        let mut all = Vec::new();
        let visit = |field: &[u8], text: &[u8]| all.extend(owner_and_details(field, text));
        let cursor = self.hash.scan_fields(cursor, core::BATCH, visit);
        (all, cursor)
    }

    fn put_details(&mut self, owner: &[u8], details: &Details) {
        self.hash.set_field(self.strings.field(owner), &Str::new(&format::write_details(details)));
    }

    fn remove_details(&mut self, owner: &[u8]) {
        if self.exists(core::Key::Hash) {
            self.hash.remove_field(self.strings.field(owner));
        }
    }

    fn group(&mut self, id: &[u8]) -> GroupState {
        let text = self.hash.field(&Str::joined(format::GROUP_PREFIX, id));
        text.and_then(|text| format::read_group(text.bytes())).unwrap_or_default()
    }

    fn put_group(&mut self, id: &[u8], state: GroupState) {
        let field = Str::joined(format::GROUP_PREFIX, id);
        if state != GroupState::default() {
            self.hash.set_field(&field, &Str::new(&format::write_group(state)));
        } else if self.exists(core::Key::Hash) {
            self.hash.remove_field(&field);
        }
    }

    fn slot_word(&mut self, word: SlotWord) -> u64 {
        let text = self.hash.field(&Str::new(&format::slot_field(word)));
        text.and_then(|text| integer(text.bytes())).unwrap_or(0).cast_unsigned()
    }

    fn put_slot_word(&mut self, word: SlotWord, bits: u64) {
        let field = Str::new(&format::slot_field(word));
        match bits.cast_signed() {
            0 => self.hash.remove_field(&field),
            bits => {
                self.hash.set_field(&field, &Str::new(itoa::Buffer::new().format(bits).as_bytes()))
            }
        }
    }

    fn window(&mut self, group: Option<&[u8]>) -> Option<Window> {
        Window::decode(self.hash.field(&window_field(group))?.bytes())
    }

    fn put_window(&mut self, group: Option<&[u8]>, window: Option<&Window>) {
        match window {
            Some(window) => self.hash.set_field(&window_field(group), &Str::new(&window.encode())),
            None if self.exists(core::Key::Hash) => self.hash.remove_field(&window_field(group)),
            None => {}
        }
    }

    fn scan_windows(&mut self, cursor: u64) -> (Vec<(GroupId, Option<Window>)>, u64) {
        let mut all = Vec::new();
        let cursor = self.hash.scan_fields(cursor, core::BATCH, |field, bytes| {
            let id = field.strip_prefix(format::WINDOW_PREFIX);
            all.extend(id.map(|id| (id.into(), Window::decode(bytes))));
        });
        (all, cursor)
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
        // Tokens are times in microseconds, so this picks about one grant in 31.
        if token % 31 == 0 && self.owner_count() >= MANY_OWNERS {
            self.make_tables();
        }
        self.token = Some(token);
        let names = Arc::clone(&self.names);
        let mut digits = itoa::Buffer::new();
        self.fencing_mut().set_string(digits.format(token).as_bytes(), &names.common.keep_ttl);
    }

    fn is_modified(&self) -> bool {
        self.owners.is_modified()
            || self.hash.is_modified()
            || self.fencing.get().is_some_and(Key::is_modified)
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
