//! The server's calls that the module can't do without. `api!` can name no other, so the load has
//! checked each one before it is used.

macro_rules! api {
    ($function:ident($($argument:expr),* $(,)?)) => {
        ($crate::server::api::$function.expect("the load checked for this call"))($($argument),*)
    };
}

macro_rules! required {
    ($($function:ident)*) => {
        // The allocator can't panic, and so does without `api!`.
        #[allow(unused_imports)]
        pub(super) use redis_module::raw::{$($function),*};

        pub(super) fn first_missing() -> Option<&'static str> {
            // SAFETY: the load has filled in the pointers, and nothing else writes them.
            let calls = unsafe { [$((stringify!($function), { $function }.is_some())),*] };
            calls.into_iter().find_map(|(name, is_there)| (!is_there).then_some(name))
        }
    };
}

required! {
    RedisModule_ACLAddLogEntry RedisModule_ACLCheckCommandPermissions
    RedisModule_ACLCheckKeyPermissions RedisModule_Alloc RedisModule_AvoidReplicaTraffic
    RedisModule_BlockClient RedisModule_BlockClientOnKeys RedisModule_BlockedClientDisconnected
    RedisModule_Call RedisModule_CallReplyArrayElement RedisModule_CallReplyInteger
    RedisModule_CallReplyStringPtr RedisModule_CallReplyType RedisModule_CloseKey
    RedisModule_CommandFilterArgGet RedisModule_CommandFilterArgsCount RedisModule_CreateCommand
    RedisModule_CreateString RedisModule_CreateTimer RedisModule_EventLoopAddOneShot
    RedisModule_Free RedisModule_FreeCallReply RedisModule_FreeModuleUser RedisModule_FreeServerInfo
    RedisModule_FreeString RedisModule_GetAbsExpire
    RedisModule_GetBlockedClientHandle RedisModule_GetBlockedClientPrivateData
    RedisModule_GetClientId RedisModule_GetClientNameById
    RedisModule_GetClientUserNameById RedisModule_GetCommand
    RedisModule_GetContextFlags RedisModule_GetCurrentUserName
    RedisModule_GetModuleUserFromUserName
    RedisModule_GetSelectedDb RedisModule_GetServerInfo RedisModule_GetServerVersion
    RedisModule_GetUsedMemoryRatio
    RedisModule_HashGet RedisModule_HashSet RedisModule_HoldString RedisModule_InfoAddFieldCString
    RedisModule_InfoAddFieldLongLong RedisModule_InfoAddSection RedisModule_IsKeysPositionRequest
    RedisModule_KeyAtPosWithFlags RedisModule_KeyType RedisModule_LoadConfigs RedisModule_Log
    RedisModule_NotifyKeyspaceEvent RedisModule_OpenKey RedisModule_RegisterClusterMessageReceiver
    RedisModule_RegisterCommandFilter RedisModule_RegisterInfoFunc RedisModule_RegisterEnumConfig
    RedisModule_RegisterNumericConfig
    RedisModule_Replicate RedisModule_ReplyWithArray
    RedisModule_ReplyWithError RedisModule_ReplyWithLongLong RedisModule_ReplyWithMap
    RedisModule_ReplyWithNull RedisModule_ReplyWithSimpleString RedisModule_ReplyWithStringBuffer
    RedisModule_Scan RedisModule_ScanCursorCreate RedisModule_ScanCursorDestroy RedisModule_ScanKey
    RedisModule_SelectDb RedisModule_SendClusterMessage RedisModule_ServerInfoGetFieldC
    RedisModule_SetAbsExpire RedisModule_SetCommandInfo RedisModule_SetDisconnectCallback
    RedisModule_SetModuleOptions RedisModule_SignalModifiedKey RedisModule_StopTimer
    RedisModule_StringDMA RedisModule_StringPtrLen RedisModule_StringTruncate
    RedisModule_SubscribeToKeyspaceEvents RedisModule_SubscribeToServerEvent
    RedisModule_UnblockClient RedisModule_UnlinkKey RedisModule_UnregisterCommandFilter
    RedisModule_ValueLength RedisModule_ZsetAdd
    RedisModule_ZsetFirstInScoreRange RedisModule_ZsetIncrby RedisModule_ZsetLastInScoreRange
    RedisModule_ZsetRangeCurrentElement RedisModule_ZsetRangeNext RedisModule_ZsetRangeStop
    RedisModule_ZsetRem RedisModule_ZsetScore
}
