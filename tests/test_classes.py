import pytest

from ticktrim.classes import ClassOrder, class_order


@pytest.mark.parametrize(
    ("outputs", "columns"),
    [
        (("down", "flat", "up"), (0, 1, 2)),
        (("Up", "Stationary", "Down"), (2, 1, 0)),
        (("p_hold", "probBuy", "SELL"), (2, 0, 1)),
        (("long", "short"), (1, 0)),
        (("class_-1", "class_0", "class_1"), (0, 1, 2)),
    ],
)
def test_classes_are_found_by_their_names(outputs, columns):
    assert class_order(outputs, len(outputs)) == ClassOrder(columns, is_named=True)


@pytest.mark.parametrize("outputs", [(), ("signal_0", "signal_1", "signal_2")])
def test_outputs_without_names_are_assumed_to_be_in_the_labels_order(outputs):
    assert class_order(outputs, 3) == ClassOrder((0, 1, 2), is_named=False)


@pytest.mark.parametrize("outputs", [("a", "b", "c"), ("up", "up", "down"), ("group", "flat", "down"), ("up", "flat")])
def test_other_names_are_not_classes(outputs):
    assert class_order(outputs, len(outputs)) is None
