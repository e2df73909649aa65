//! An election that takes a minute. Tests start in the order of their names, so here it runs beside the others.

use testbed::{Launch, Partition, Sentinels};

use crate::support::*;
use crate::voters::{assert_no_overlap, set_down_after};

#[test]
fn sentinels_that_take_over_a_minute_to_fail_over_are_not_forgotten() {
    let set = Sentinels::launch(&Launch::shimmed(&[NOT_ELIGIBLE]));
    set_down_after(&set, 62_000);
    set.nodes[1].connect().ok("CONFIG SET replica-priority 1");
    hold_under_voters(&set.nodes[0], 3);
    let _cut = Partition::between(&set.nodes[..1], &set.sentinels);
    assert_no_overlap(&set.nodes[0], &set.nodes[1]);
}
