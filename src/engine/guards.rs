/// Lets the fault-injection run show that its checker notices a guard's absence. Only a debug build
/// reads `SEMAPHORE_UNGUARDED`.
pub fn is_on(guard: &str) -> bool {
    let is_named = |names: String| names.split(',').any(|name| name == guard);
    !cfg!(debug_assertions) || !std::env::var("SEMAPHORE_UNGUARDED").is_ok_and(is_named)
}
