//! Registers a command with its entry in `COMMAND DOCS`.

use std::ffi::{CStr, CString, c_int};
use std::fmt::Display;
use std::{mem, ptr};

use redis_module::raw;

use super::{Context, OK, Str, guarded};

pub(super) const PANIC_REPLY: &str =
    "ERR the semaphore module failed inside; the server's log says where";

pub trait Command {
    const SPEC: Spec;

    /// For a command with [`Argument::Names`]: how many follow its first argument.
    fn count_names(_args: &[Str]) -> usize {
        0
    }

    /// Sends the reply, unless it fails or parks the client. `args` lacks the command's name.
    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display>;
}

pub struct Spec {
    pub name: &'static CStr,
    pub summary: &'static CStr,
    pub complexity: &'static CStr,
    pub flags: &'static str,
    pub acl_categories: &'static CStr,
    pub tips: Option<&'static CStr>,
    /// What it does with the semaphores that it names, if any.
    pub access: Option<KeyAccess>,
    pub arguments: &'static [Argument],
    /// The release that brought it.
    pub since: &'static CStr,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyAccess {
    Read,
    Write,
}

impl KeyAccess {
    fn key_flags(self) -> u32 {
        self.permissions()
            | if self == Self::Read {
                raw::REDISMODULE_CMD_KEY_RO
            } else {
                raw::REDISMODULE_CMD_KEY_RW
            }
    }

    pub(super) fn permissions(self) -> u32 {
        match self {
            Self::Read => raw::REDISMODULE_CMD_KEY_ACCESS,
            Self::Write => raw::REDISMODULE_CMD_KEY_ACCESS | raw::REDISMODULE_CMD_KEY_UPDATE,
        }
    }
}

/// One part of a command's syntax. The first four are required, the others optional.
pub enum Argument {
    Name,
    /// As many as the argument before says.
    Names,
    Text(&'static CStr),
    Integer(&'static CStr),
    Flag(&'static CStr),
    /// An option, and what its value is called.
    TextOption(&'static CStr, &'static CStr),
    IntegerOption(&'static CStr, &'static CStr),
    OneOf(&'static CStr, &'static [Argument]),
    /// A flag, and options that only come with it.
    Group(&'static CStr, &'static [Argument]),
    /// The same, any number of times.
    Repeated(&'static CStr, &'static [Argument]),
}

impl Spec {
    const fn has_several_names(&self) -> bool {
        matches!(self.arguments, [_, Argument::Names, ..])
    }
}

impl Argument {
    fn is_required(&self) -> bool {
        matches!(self, Self::Name | Self::Names | Self::Text(_) | Self::Integer(_))
    }
}

/// Holds what the server's structures point to, until it has copied them.
#[derive(Default)]
struct Arena {
    lists: Vec<Vec<raw::RedisModuleCommandArg>>,
    names: Vec<CString>,
}

impl Arena {
    fn describe(
        &mut self,
        arguments: &[Argument],
        is_optional: fn(usize, &Argument) -> bool,
    ) -> *mut raw::RedisModuleCommandArg {
        // SAFETY: all zeroes is a valid argument, and the one that ends a list.
        let blank: raw::RedisModuleCommandArg = unsafe { mem::zeroed() };
        let mut list = vec![blank; arguments.len() + 1];
        for (index, (argument, entry)) in arguments.iter().zip(&mut list).enumerate() {
            use raw::*;
            let (name, token, kind) = match *argument {
                Argument::Name | Argument::Names => {
                    (c"name", None, RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_KEY)
                }
                Argument::Text(name) => {
                    (name, None, RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_STRING)
                }
                Argument::Integer(name) => {
                    (name, None, RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_INTEGER)
                }
                Argument::Flag(token) => {
                    (token, Some(token), RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_PURE_TOKEN)
                }
                Argument::TextOption(token, name) => {
                    (name, Some(token), RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_STRING)
                }
                Argument::IntegerOption(token, name) => {
                    (name, Some(token), RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_INTEGER)
                }
                Argument::OneOf(name, choices) => {
                    entry.subargs = self.describe(choices, |_, _| false);
                    (name, None, RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_ONEOF)
                }
                Argument::Group(name, parts) | Argument::Repeated(name, parts) => {
                    entry.subargs = self.describe(parts, |index, _| index > 0);
                    (name, None, RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_BLOCK)
                }
            };
            self.names.push(CString::new(name.to_bytes().to_ascii_lowercase()).unwrap_or_default());
            entry.name = self.names[self.names.len() - 1].as_ptr();
            entry.token = token.map_or(ptr::null(), CStr::as_ptr);
            entry.type_ = kind;
            entry.key_spec_index =
                if matches!(argument, Argument::Name | Argument::Names) { 0 } else { -1 };
            let repeats = matches!(argument, Argument::Names | Argument::Repeated(..));
            entry.flags = (REDISMODULE_CMD_ARG_OPTIONAL * u32::from(is_optional(index, argument))
                + REDISMODULE_CMD_ARG_MULTIPLE * u32::from(repeats))
                as c_int;
        }
        let start = list.as_mut_ptr();
        self.lists.push(list);
        start
    }
}

impl Context {
    /// Gives the command's name.
    pub fn register<C: Command>(&self) -> Result<&'static CStr, String> {
        let spec = C::SPEC;
        // SAFETY: load wrote the pointer, and nothing writes it again. Redis 7.0 has no such call.
        let set_categories = unsafe { raw::RedisModule_SetCommandACLCategories };
        // The `blocking` flag came with that call.
        let flags = if set_categories.is_some() {
            spec.flags.into()
        } else {
            spec.flags.replace(" blocking", "")
        };
        // A cluster routes by fixed positions or by asking the command, and never by a key spec.
        let asks = if spec.has_several_names() { " getkeys-api" } else { "" };
        let flags = CString::new(flags + asks).unwrap_or_default();
        let key = (spec.access.is_some() && !spec.has_several_names()).into();
        let mut arena = Arena::default();
        let mut key_specs = key_specs(&spec);
        let version = raw::RedisModuleCommandInfoVersion {
            version: 1,
            sizeof_historyentry: size_of::<raw::RedisModuleCommandHistoryEntry>(),
            sizeof_keyspec: size_of::<raw::RedisModuleCommandKeySpec>(),
            sizeof_arg: size_of::<raw::RedisModuleCommandArg>(),
        };
        let required =
            1 + spec.arguments.iter().filter(|argument| argument.is_required()).count() as c_int;
        let info = raw::RedisModuleCommandInfo {
            version: &version,
            summary: spec.summary.as_ptr(),
            complexity: spec.complexity.as_ptr(),
            since: spec.since.as_ptr(),
            history: ptr::null_mut(),
            tips: spec.tips.map_or(ptr::null(), CStr::as_ptr),
            arity: if spec.arguments.iter().all(Argument::is_required) {
                required
            } else {
                -required
            },
            key_specs: if spec.access.is_some() { key_specs.as_mut_ptr() } else { ptr::null_mut() },
            args: match spec.arguments {
                [] => ptr::null_mut(),
                arguments => arena.describe(arguments, |_, argument| !argument.is_required()),
            },
        };
        // SAFETY: all that `info` points to is live and ends as the server expects, which copies it.
        // The command is looked up only once it has been created.
        let registered = unsafe {
            api!(RedisModule_CreateCommand(
                self.0,
                spec.name.as_ptr(),
                Some(on_command::<C>),
                flags.as_ptr(),
                key,
                key,
                key
            )) == OK
                && {
                    let command = api!(RedisModule_GetCommand(self.0, spec.name.as_ptr()));
                    api!(RedisModule_SetCommandInfo(command, &info)) == OK
                        && set_categories
                            .is_none_or(|set| set(command, spec.acl_categories.as_ptr()) == OK)
                }
        };
        if registered {
            Ok(spec.name)
        } else {
            Err(format!("the server refused the command {:?}", spec.name))
        }
    }
}

fn key_specs(spec: &Spec) -> [raw::RedisModuleCommandKeySpec; 2] {
    // SAFETY: all zeroes is a valid key spec, and the one that ends a list.
    let mut specs: [raw::RedisModuleCommandKeySpec; 2] = unsafe { mem::zeroed() };
    if let Some(access) = spec.access {
        specs[0].notes = c"Also uses <name>:owners and <name>:fencing".as_ptr();
        specs[0].flags = access.key_flags().into();
        specs[0].begin_search_type =
            raw::RedisModuleKeySpecBeginSearchType_REDISMODULE_KSPEC_BS_INDEX;
        specs[0].bs.index.pos = 1;
        if spec.has_several_names() {
            specs[0].find_keys_type =
                raw::RedisModuleKeySpecFindKeysType_REDISMODULE_KSPEC_FK_KEYNUM;
            (specs[0].fk.keynum.firstkey, specs[0].fk.keynum.keystep) = (1, 1);
        } else {
            specs[0].find_keys_type =
                raw::RedisModuleKeySpecFindKeysType_REDISMODULE_KSPEC_FK_RANGE;
            specs[0].fk.range.keystep = 1;
        }
    }
    specs
}

unsafe extern "C" fn on_command<C: Command>(
    context: *mut raw::RedisModuleCtx,
    argv: *mut *mut raw::RedisModuleString,
    argc: c_int,
) -> c_int {
    let context = Context::new(context);
    // SAFETY: the server lends the arguments for this call.
    let args = unsafe { Str::borrow_all(argv, argc) };
    // SAFETY: the context is live.
    let asks_for_keys = || unsafe { api!(RedisModule_IsKeysPositionRequest(context.0)) } != 0;
    if const { C::SPEC.has_several_names() } && asks_for_keys() {
        let flags = C::SPEC.access.map_or(0, KeyAccess::key_flags) as c_int;
        let count = guarded(|| C::count_names(&args[1..])).unwrap_or(0) as c_int;
        for position in 2..argc.min(2 + count) {
            // SAFETY: the position is that of an argument.
            unsafe { api!(RedisModule_KeyAtPosWithFlags(context.0, position, flags)) };
        }
        return OK;
    }
    if guarded(|| C::run(&context, &args[1..]).unwrap_or_else(|error| context.reply_error(error)))
        .is_none()
    {
        context.reply_error(PANIC_REPLY);
    }
    OK
}
