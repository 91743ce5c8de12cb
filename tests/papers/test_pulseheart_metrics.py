"""PulseHeart's EF classes, class-balanced subsets and metrics."""

from collections import Counter

from echo_lightning.data.study import Study
from echo_lightning.papers.pulseheart import metrics


def test_ef_of_40_is_mid_range_and_50_is_preserved():
    ef_values = (39.9, 40, 50, 50.1, 100)
    actual = {}
    for target in metrics.TARGETS:
        class_names = metrics.get_classes(target).names
        actual[target] = [class_names[metrics.get_class_index(ef, target)] for ef in ef_values]
    assert actual == {
        "reduced": ["rEF", "rest", "rest", "rest", "rest"],
        "not-preserved": ["npEF", "npEF", "pEF", "pEF", "pEF"],
        "three-way": ["rEF", "mEF", "pEF", "pEF", "pEF"],
    }


def test_balanced_subset_matches_smallest_class_regardless_of_order():
    ef_values = [30] * 3 + [45] * 5 + [60] * 20
    studies = [Study(str(index), str(index), "test", (), ef) for index, ef in enumerate(ef_values)]
    subset = metrics.select_balanced_subset(studies, "three-way")
    assert Counter(study.ef for study in subset) == {30: 3, 45: 3, 60: 3}
    assert metrics.select_balanced_subset(studies[::-1], "three-way") == subset[::-1]
