//! Rust's test runner can only skip a test that is marked when it is compiled, so this marks it.

use proc_macro::TokenStream;

/// `#[needs::server("Redis 8.4 or Valkey 9")]` above `#[test]` runs the test on these versions and
/// later ones. On any other server the runner reports it as ignored, and says why.
#[proc_macro_attribute]
pub fn server(wanted: TokenStream, test: TokenStream) -> TokenStream {
    let reason = reason_to_skip(wanted.to_string().trim_matches('"'), env!("SERVER_BANNER"));
    let mark = reason.map(|reason| format!("#[ignore = {reason:?}]")).unwrap_or_default();
    mark.parse::<TokenStream>().unwrap().into_iter().chain(test).collect()
}

/// `banner` is what `redis-server --version` prints. Without one the test runs, and fails.
fn reason_to_skip(wanted: &str, banner: &str) -> Option<String> {
    let oldest: Vec<_> = wanted.split(" or ").map(|release| parse(release, " ")).collect();
    let known = oldest.iter().all(|(name, _)| ["Redis", "Valkey"].contains(name));
    assert!(known, "expected servers as in \"Redis 8.4 or Valkey 9\"");
    let running = banner.split_once(" sha=")?.0;
    let (name, version) = parse(running, " server v=");
    let can_run = oldest.iter().any(|oldest| oldest.0 == name && oldest.1 <= version);
    (!can_run).then(|| format!("needs {wanted}, and this is {}", running.replace("server v=", "")))
}

fn parse<'a>(release: &'a str, separator: &str) -> (&'a str, Vec<u32>) {
    let (name, version) = release.split_once(separator).expect("a server's name and its version");
    (name, version.split('.').map(|part| part.parse().expect("a version in numbers")).collect())
}

#[cfg(test)]
mod tests {
    use super::reason_to_skip;

    fn on(name: &str, version: &str, wanted: &str) -> Option<String> {
        reason_to_skip(wanted, &format!("{name} server v={version} sha=00000000:0 bits=64"))
    }

    #[test]
    fn a_test_runs_on_the_named_versions_and_later_ones() {
        for (name, version) in [("Redis", "8.4.0"), ("Redis", "8.10.1"), ("Valkey", "10.0.0")] {
            assert_eq!(on(name, version, "Redis 8.4 or Valkey 9"), None);
        }
    }

    #[test]
    fn it_is_skipped_on_older_servers_and_on_other_kinds() {
        let reason = on("Redis", "8.2.9", "Redis 8.4 or Valkey 8").unwrap();
        assert_eq!(reason, "needs Redis 8.4 or Valkey 8, and this is Redis 8.2.9");
        assert!(on("Valkey", "9.1.0", "Redis 8").is_some());
    }

    #[test]
    #[should_panic(expected = "expected servers")]
    fn a_misspelt_server_does_not_skip_it_everywhere() {
        on("Valkey", "9.1.0", "Valky 9");
    }
}
