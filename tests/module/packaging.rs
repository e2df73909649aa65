//! The make targets that a new user runs.

use std::process::Command;

use testbed::paths;

/// The library under test is built already, and must not change under the other tests.
fn make(args: &[&str]) -> String {
    let output = Command::new("make")
        .current_dir(paths::root())
        .args(["-o", "build", &format!("MODULE={}", paths::module().display())])
        .args(args)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_demo_tells_its_story_and_stops_its_server() {
    let story = make(&["demo"]);
    let mut rest = story.as_str();
    for scene in [
        "OWNER A",
        "used=2",
        "C is parked",
        "SEM.RELEASE",
        "owner=C",
        "owner=D",
        "SEM.REFRESH",
        "(nil)",
    ] {
        rest =
            rest.split_once(scene).unwrap_or_else(|| panic!("no {scene} in order in:\n{story}")).1;
    }
    let pid = story.split_once("pid ").unwrap().1.split(')').next().unwrap();
    assert!(!std::path::Path::new("/proc").join(pid).exists());
}

#[test]
fn help_lists_the_targets() {
    let help = make(&["help"]);
    for target in
        ["demo", "run", "test", "test-matrix", "lint", "install", "bench", "chaos", "dist"]
    {
        assert!(help.contains(&format!("make {target} ")), "{target} in:\n{help}");
    }
}
