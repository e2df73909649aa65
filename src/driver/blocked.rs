//! Blocked clients, and the replies that the server may still drop after they were sent.

use std::collections::BTreeMap;

use redis_semaphore_core::{CallId, Outcome, Reply};

use crate::server::{BlockedClient, Context, Str, Topic};

struct Blocked {
    client: BlockedClient,
    is_unblocked_by_us: bool,
    /// Its grants, while the server holds them back.
    held: Option<Reply>,
}

#[derive(Default)]
pub struct BlockedClients {
    by_call: BTreeMap<CallId, Blocked>,
    /// Valkey holds a reply back for a turn, and drops it if the client goes meanwhile.
    server_holds_replies: bool,
    /// Whether a reply can trip `client-output-buffer-limit`, and so be dropped with its client.
    output_is_limited: bool,
    /// Grants that Valkey has held back, with their clients, to be checked against that limit.
    unchecked: Vec<(u64, Reply)>,
}

impl BlockedClients {
    pub fn new(context: &Context) -> Self {
        let mut clients = Self { server_holds_replies: context.is_valkey(), ..Self::default() };
        clients.follow_config(context);
        clients
    }

    pub fn follow_config(&mut self, context: &Context) {
        let limits = context.config("client-output-buffer-limit");
        self.output_is_limited = limits.is_some_and(|limits| !limits.starts_with("normal 0 0 "));
    }

    pub fn count(&self) -> usize {
        self.by_call.len()
    }

    pub fn block(&mut self, context: &Context, key: Option<&Str>, call: CallId) {
        let client = BlockedClient::block(context, key, call);
        self.by_call.insert(call, Blocked { client, is_unblocked_by_us: false, held: None });
    }

    pub fn mark_unblocked(&mut self, call: CallId) -> Option<BlockedClient> {
        let blocked = self.by_call.get_mut(&call)?;
        blocked.is_unblocked_by_us = true;
        Some(blocked.client.clone())
    }

    /// Keeps grants that the server has yet to pass on. Any other outcome comes back.
    pub fn keep_if_held(
        &mut self,
        context: &Context,
        call: CallId,
        outcome: Outcome,
    ) -> Option<Outcome> {
        match (self.by_call.get_mut(&call), outcome) {
            (Some(blocked), Ok(reply @ Reply::Granted(_)))
                if self.server_holds_replies && blocked.is_unblocked_by_us =>
            {
                if self.output_is_limited {
                    context.subscribe(Topic::Clients);
                    self.unchecked.push((context.client_id(), reply.clone()));
                }
                blocked.held = Some(reply);
                None
            }
            (_, outcome) => Some(outcome),
        }
    }

    /// Gives the grants that the server was holding for this call. Once it `is_over`, it is forgotten.
    pub fn end(&mut self, call: CallId, is_over: bool) -> Option<Reply> {
        match is_over {
            true => self.by_call.remove(&call)?.held,
            false => self.by_call.get_mut(&call)?.held.take(),
        }
    }

    /// Whether this reply, which has been sent, has grants that will never arrive.
    pub fn is_dropping(&self, context: &Context, client_id: u64, reply: &Reply) -> bool {
        self.output_is_limited && reply.grants().next().is_some() && context.is_dropping(client_id)
    }

    pub fn has_unchecked(&self) -> bool {
        !self.unchecked.is_empty()
    }

    /// The held replies that the server has dropped as it passed them on. `closing` is a client that it
    /// is freeing, which can come first; otherwise this is the end of a turn.
    pub fn take_dropped(&mut self, context: &Context, closing: Option<u64>) -> Vec<Reply> {
        let due =
            self.unchecked.extract_if(.., |(id, _)| closing.is_none_or(|closing| closing == *id));
        due.filter(|(id, _)| context.is_dropping(*id)).map(|(_, reply)| reply).collect()
    }
}
