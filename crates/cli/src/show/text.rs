//! Names and owners are anyone's bytes, and must stay text wherever they are shown.

/// A name or an owner with escapes as in a shell's `$'...'`. Different bytes never look the same.
pub fn shown(bytes: &[u8]) -> String {
    escape_invalid(bytes, |text| harmless(&text.replace('\\', "\\\\")))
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

pub fn escape_invalid(bytes: &[u8], valid: impl Fn(&str) -> String) -> String {
    let chunks = bytes.utf8_chunks();
    chunks
        .map(|chunk| format!("{}{}", valid(chunk.valid()), chunk.invalid().escape_ascii()))
        .collect()
}
