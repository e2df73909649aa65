use std::ops::ControlFlow;
use std::ptr;

use super::{Key, known_or};
use crate::server::{OK, Str};

impl Key<'_> {
    pub fn score(&self, member: &Str) -> Option<f64> {
        let (key, mut score) = (self.readable()?, 0.0);
        // SAFETY: the key is open, and the member is live.
        (unsafe { api!(RedisModule_ZsetScore(key, member.as_ptr(), &mut score)) } == OK)
            .then_some(score)
    }

    pub fn add_member(&mut self, member: &Str, score: i64) {
        let (is_first, key) = (self.length() == 0, self.writable());
        // SAFETY: the key is open, and the member is live.
        unsafe { api!(RedisModule_ZsetAdd(key, score as f64, member.as_ptr(), ptr::null_mut())) };
        self.known.lowest_score.set(is_first.then_some(Some(score as f64)));
        self.replicate_score(member, score);
    }

    /// By an increment, where that is exact: Redis 8.8 counts every add as a new member in `INFO keysizes`.
    pub fn change_score(&mut self, member: &Str, from: i64, score: i64) {
        let (key, mut reached) = (self.writable(), f64::NAN);
        // SAFETY: the key is open, the member is live, and the flags may be left out.
        unsafe {
            api!(RedisModule_ZsetIncrby(
                key,
                (score - from) as f64,
                member.as_ptr(),
                ptr::null_mut(),
                &mut reached
            ))
        };
        // Another program's score may have been a fraction or infinite.
        if reached != score as f64 {
            return self.add_member(member, score);
        }
        self.replicate_score(member, score);
    }

    fn replicate_score(&self, member: &Str, score: i64) {
        let mut digits = itoa::Buffer::new();
        let (name, digits, member) = (self.name.as_ptr(), digits.format(score), member.as_ptr());
        // SAFETY: the arguments are live, and match the format.
        unsafe {
            api!(RedisModule_Replicate(
                self.context.0,
                c"ZADD".as_ptr(),
                c"sbs".as_ptr(),
                name,
                digits.as_ptr(),
                digits.len(),
                member
            ))
        };
    }

    pub fn remove_member(&mut self, member: &Str) {
        let key = self.writable();
        // SAFETY: the key is open, and no range over it is.
        unsafe { api!(RedisModule_ZsetRem(key, member.as_ptr(), ptr::null_mut())) };
        self.replicate_with(c"ZREM", member);
    }

    /// Adds a member that the set lacks, and removes it. Nothing changes but the encoding, so nothing replicates.
    pub fn pass_member(&mut self, member: &Str) {
        let key = self.writable();
        // SAFETY: the key is open, no range over it is, and the member is live.
        unsafe {
            api!(RedisModule_ZsetAdd(key, 0.0, member.as_ptr(), ptr::null_mut()));
            api!(RedisModule_ZsetRem(key, member.as_ptr(), ptr::null_mut()));
        }
    }

    /// Visits, in rising order, the members that score more than `above` and no more than `up_to`.
    /// Without `above` it starts at the first.
    pub fn each_member(
        &self,
        above: Option<f64>,
        up_to: f64,
        mut visit: impl FnMut(&[u8], f64) -> ControlFlow<()>,
    ) {
        let Some(key) = self.readable() else { return };
        let (lowest, exclusive) = (above.unwrap_or(f64::NEG_INFINITY), above.is_some().into());
        // SAFETY: the key is open, and the shared borrow keeps it from changing during the range.
        unsafe {
            if api!(RedisModule_ZsetFirstInScoreRange(key, lowest, up_to, exclusive, 0)) != OK {
                return;
            }
            while let Some((member, score)) = self.current_member() {
                if visit(member.bytes(), score).is_break()
                    || api!(RedisModule_ZsetRangeNext(key)) == 0
                {
                    break;
                }
            }
            api!(RedisModule_ZsetRangeStop(key));
        }
    }

    pub fn lowest_score(&self) -> Option<f64> {
        if self.length() == 0 {
            return None;
        }
        known_or(&self.known.lowest_score, || {
            let mut lowest = None;
            self.each_member(None, f64::INFINITY, |_, score| {
                lowest = Some(score);
                ControlFlow::Break(())
            });
            lowest
        })
    }

    pub fn highest_score(&self) -> Option<f64> {
        let key = self.readable()?;
        // SAFETY: as in `each_member`.
        unsafe {
            if api!(RedisModule_ZsetLastInScoreRange(key, f64::NEG_INFINITY, f64::INFINITY, 0, 0))
                != OK
            {
                return None;
            }
            let highest = self.current_member().map(|(_, score)| score);
            api!(RedisModule_ZsetRangeStop(key));
            highest
        }
    }

    /// # Safety
    /// A range over this key is open.
    unsafe fn current_member(&self) -> Option<(Str, f64)> {
        let mut score = 0.0;
        // SAFETY: the range is open, and the member, if any, is ours to free.
        let member = unsafe {
            Str::adopt(api!(RedisModule_ZsetRangeCurrentElement(self.handle, &mut score)))
        };
        member.map(|member| (member, score))
    }

    /// `ZCOUNT` above a score, in O(log n). The key API has no such call.
    pub fn count_above(&mut self, score: i64) -> Option<i64> {
        self.while_closed(|context, name| context.call_zcount(name, &format!("({score}")))
    }
}
