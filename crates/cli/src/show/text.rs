//! Names and owners are anyone's bytes, and must stay text wherever they are shown.

/// A name or an owner with escapes as in a shell's `$'...'`. Different bytes never look the same.
pub fn shown(bytes: &[u8]) -> String {
    let escaped = bytes
        .iter()
        .flat_map(|byte| if *byte == b'\\' { b"\\\\" } else { std::slice::from_ref(byte) });
    harmless(&redis_semaphore_client::readable(&Vec::from_iter(escaped.copied())))
}

/// Text without the characters that could steer a terminal or break a line.
pub fn harmless(text: &str) -> String {
    let escape = |character: char| match character {
        _ if is_steering(character) => character.to_string().as_bytes().escape_ascii().to_string(),
        _ => character.to_string(),
    };
    text.chars().map(escape).collect()
}

/// A control character, a line or paragraph separator, or a change of writing direction.
pub fn is_steering(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
