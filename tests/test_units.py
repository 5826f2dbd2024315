import pytest

from ticktrim.errors import InputError
from ticktrim.units import aligned, parse_duration_us


@pytest.mark.parametrize(("text", "us"), [("80us", 80), ("80 µs", 80), ("1.5MS", 1500), ("500ns", 0.5), ("4m", 2.4e8)])
def test_durations(text, us):
    assert parse_duration_us(text) == us


@pytest.mark.parametrize("text", ["80", "0us", "-3ms", "fast", "", "1,5ms", "80 parsecs"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(InputError, match="like 80us"):
        parse_duration_us(text)


def test_a_table_lines_up_and_shows_terminal_codes_as_text():
    assert aligned([("name", "rows"), ("a\x1b[2J", 12), ("b", "")]).splitlines() == [
        "name      rows",
        r"a\x1b[2J  12",
        "b",
    ]
