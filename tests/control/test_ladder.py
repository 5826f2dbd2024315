from dataclasses import replace

from testkit import bundles
from ticktrim.control.ladder import usable_rungs


def test_a_rung_below_the_floor_on_the_test_rows_is_not_stepped_to():
    manifest, _ = bundles.contents()
    slower, chosen, faster, fastest = manifest.ladder
    assert usable_rungs(manifest) == [chosen, faster, fastest]
    ladder = (slower, chosen, replace(faster, test_fidelity=0.948), fastest)
    assert usable_rungs(replace(manifest, ladder=ladder)) == [chosen, fastest]
