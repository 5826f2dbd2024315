"""Files as spreadsheets and people save them."""

import re

import numpy as np
import pytest

from tests.market.books import book_frame, book_rows, feature_frame, timed, times_ns
from ticktrim.errors import InputError
from ticktrim.market.read import read

BOOK = timed(book_frame(book_rows())).write_csv()
FEATURES = feature_frame().write_csv()


def by_line(change):
    return lambda text: "".join(change(at, line) + "\n" for at, line in enumerate(text.splitlines()))


VARIANTS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: re.sub(r"(;-?\d+)\.", r"\1,", text.replace(",", ";")),
    "tabs": lambda text: text.replace(",", "\t"),
    "upper case": str.upper,
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": by_line(lambda _, line: '"' + line.replace(",", '","') + '"'),
    "blank rows": by_line(lambda at, line: line + ["", "\n", "\n,,,,", "\n  "][at % 4]),
    "a line of spaces": lambda text: text.replace("\n", "\n  \n", 2),
    "title": lambda text: 'Export, "AAPL"; 2012\nrows,40\n\n' + text,
    "separator hint": lambda text: "sep=,\n" + text,
    "pandas index": by_line(lambda at, line: f"{at - 1 if at else ''},{line}"),
    "filtered index": by_line(lambda at, line: f"{3 * at + 7 if at else 'zeile'},{line}"),
    "trailing separator": by_line(lambda _, line: line + ","),
    "remarks": by_line(lambda at, line: line + (",gut für €" if at else ",remark")),
}


def read_text(tmp_path, text, **options):
    (tmp_path / "file.csv").write_bytes(text.encode())
    return read(tmp_path / "file.csv", **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_book(tmp_path, variant):
    ticks = read_text(tmp_path, VARIANTS[variant](BOOK))
    assert ticks.is_book
    np.testing.assert_array_equal(ticks.rows, book_rows())
    np.testing.assert_array_equal(ticks.times_ns, times_ns())


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_feature_table(tmp_path, variant):
    ticks = read_text(tmp_path, VARIANTS[variant](FEATURES))
    assert [name.lower() for name in ticks.names] == ["spread", "imbalance", "momentum"]
    np.testing.assert_array_equal(ticks.rows, feature_frame()[:, 1:4].to_numpy())
    np.testing.assert_array_equal(ticks.labels, np.arange(40) % 3)
    np.testing.assert_array_equal(ticks.times_ns, times_ns())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('a,b\n"1,234.5",2\n3,"4,000"\n', [[1234.5, 2], [3, 4000]]),
        ("a;b\n1.234,5;2\n3;4.000\n", [[1234.5, 2], [3, 4000]]),
        ("a,b\n−1.5,true\n+2e1,FALSE\n", [[-1.5, 1], [20, 0]]),
        ("5.859.400;200\n5.859.100;1.800\n", [[5859400, 200], [5859100, 1800]]),
        ("1.5, 2.5,\r3.5, -4.5,\r", [[1.5, 2.5], [3.5, -4.5]]),
        ("0,1,2\n-5,6,7\n8,9,1\n", [[-5, 6, 7], [8, 9, 1]]),
        ("# a b\n1.5 2.5\n3.5 -4.5\n", [[1.5, 2.5], [3.5, -4.5]]),
        ("1.5 2.5\n3.5 -4.5\n", [[1.5, 2.5], [3.5, -4.5]]),
        ("\ufeff1.5,2.5\n3.5,-4.5\n", [[1.5, 2.5], [3.5, -4.5]]),
        ("^a.*$,row\n1.5,2\n3.5,1\n", [[1.5], [3.5]]),
    ],
)
def test_ways_to_write_numbers(tmp_path, text, expected):
    assert read_text(tmp_path, text).rows.tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\n\na,b\n1,2\n\n3,4x\n5,6\n", r"line 6, column 2 \(b\): '4x' is not a number"),
        ("a,b\n1,#DIV/0!\n3,4\n5,6\n", r"line 2, column 2 \(b\): '#DIV/0!'"),
        ("a,b\n1,2\n3,\n", r"line 3, column 2 \(b\): the feature is empty"),
        ("a,b\n1,2\ninf,3\n", r"line 3, column 1 \(a\): the feature is infinite"),
        ("a,b\n1,2\n1,234.5,6\n7,8\n", "line 3: more than the table's 2 cells"),
        ("a,b\n1,2\n3,4\na,b\n5,6\n", r"line 4, column 1 \(a\): 'a' is not a number"),
        ("a;b\n1,234;2\n3,456;4\n", "line 2, .*decimal comma or a thousands separator"),
        ("bid,ask,bid_size,ask_size\n5,6,1,1\n5,6,1,", r"line 3, column 4 \(ask_size\): empty"),
        ("bid,ask,bid_size,ask_size\n5,6,1,1\n5,6,-2,1\n", r"line 3, column 3 \(bid_size\): the size -2"),
        ("a,label\n1.5,0\n2.5,1\n1.5,2\n0.5,oops\n", r"line 5, column 2 \(label\): 'oops'"),
        ("a,b,label\n1.5,2.5,0\n2.5,1\n1.5,0.5,\n", "line 3: only 2 of the table's 3 cells"),
        ("ask1,as1,bid1,bs1,ask2,as2,bid2,bs2\n6,1,5,1,7,1,4,1\n6,1,5,1", "line 3: only 4"),
        ('bids,asks,n\n"[[1, 2]]","[[3, 4]]",1\n', r"line 2, column 2 \(asks\): .* is a list written as text"),
        ("a,b\n1,5%\n2,7%\n", r"line 2, column 2 \(b\): '5%'"),
        ("1.5,,2\n2.5,,3\n", "line 1, column 2 .*empty"),
        ('a,b\n1,2\n3,"4\n5,6\n7,8\n', "line 3: a quote is never closed"),
        ("a,A\n1,2\n", "two columns named"),
        ("a,b\n", "0 rows"),
        ("", "empty"),
    ],
)
def test_faults_are_placed(tmp_path, text, message):
    with pytest.raises(InputError, match=f"file.csv.*{message}"):
        read_text(tmp_path, text)


def test_untidy_cells_far_into_a_file(tmp_path):
    """The quick reading gives up, and the careful one takes over with no row lost or repeated."""
    values = np.random.default_rng(0).integers(-999, 999, (200_000, 2))
    lines = [f"{a},{b}" for a, b in values]
    lines[100_000] += ".0"
    lines[150_000] = lines[150_000].replace(",", " ,")
    lines.insert(1000, "")
    np.testing.assert_array_equal(read_text(tmp_path, "\n".join(["a,b", *lines])).rows, values)
    lines[190_000] = "1,x"
    with pytest.raises(InputError, match="line 190002, column 2"):
        read_text(tmp_path, "\n".join(["a,b", *lines]))


def test_times_and_symbols_that_stop_being_integers_far_into_a_file(tmp_path):
    lines = [f"{1_340_271_000 + row},7,0.5" for row in range(100_000)]
    ticks = read_text(tmp_path, "\n".join(["time,symbol,a", *lines, "1340371000.5,007,0.5"]))
    assert ticks.runs == (("7", 0, 100_000), ("007", 100_000, 100_001))
    assert ticks.times_ns[-2:].tolist() == [1_340_370_999 * 10**9, 1_340_371_000_500_000_000]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("time", ["2012-06-21T09:30:00Z", "2012-06-21T09:30:00.125Z"]),
        ("time", ["2012-06-21 11:30:00+02:00", "2012-06-21 05:30:00.125000-04:00"]),
        ("time", ["21.06.2012 09:30:00", "21.06.2012 09:30:00.125"]),
        ("time", ["6/21/2012 9:30:00 AM", "6/21/2012 9:30:00.125 AM"]),
        ("time", ["2012.06.21D09:30:00.000000000", "2012.06.21D09:30:00.125000000"]),
        ("time", ["6/21/2012 9:30 AM", "6/21/2012 1:30:00.125 PM +04:00"]),
        ("time", ["2012/06/21 09:30 UTC", "2012/06/21 09:30:00.125"]),
        ("time", ["6/21/12 9:30:00", "6/21/12 9:30:00.125"]),
        ("time", ["21/06/12 09:30:00", "21/06/12 09:30:00.125"]),
        ("date,time", ["21-Jun-12,09:30:00", "21-Jun-12,09:30:00.125"]),
        ("time", ["1340271000", "1340271000.125"]),
        ("ts", ["1340271000000", "1340271000125"]),
        ("Timestamp", ["1340271000000000000", "1340271000125000000"]),
        ("whenever", ["2012-06-21 09:30:00", "2012-06-21 09:30:00.125"]),
        ("date,time", ["2012-06-21,09:30:00", "2012-06-21,09:30:00.125"]),
        ("date,time_ms", ["20120621,34200000", "20120621,34200125"]),
        ("date,seconds", ["2012-06-21,34200.0", "2012-06-21,34200.125"]),
    ],
)
def test_ways_to_write_times(tmp_path, header, cells):
    ticks = read_text(tmp_path, f"{header},a,b\n" + "".join(f"{cell},1.5,2.5\n" for cell in cells))
    assert ticks.names == ("a", "b")
    np.testing.assert_array_equal(ticks.times_ns, times_ns(2))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024 09:30:00"], "line 2.*day/month or month/day"),
        (["1/2/24 9:30"], "line 2.*day/month or month/day"),
        (["2012-06-21 09:30:00", "0001-01-01 00:00:00"], "line 3.*is not a time"),
        (["1.34027E+15"], "a spreadsheet has rounded"),
        (["2012-06-21 09:30:00", "noon", "2012-06-21 09:30:01"], "line 3.*'noon' is not a time"),
        (["1340271000", "", "1340271001"], "line 3.*the time is missing"),
        (["1340271003", "1340271002", "1340271001"], "time runs backwards"),
    ],
)
def test_times_that_cannot_be_trusted(tmp_path, cells, message):
    text = "time,a,b\n" + "".join(f"{cell},1.5,2.5\n" for cell in cells)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, text)
    assert read_text(tmp_path, text, columns={"time": "ignore"}).rows.shape == (len(cells), 2)
