"""Well-known layouts, in small made-up files: every column gets its right role, or the user is asked."""

import json

import numpy as np
import polars as pl
import pytest

from tests.market.books import book_rows
from ticktrim.errors import InputError
from ticktrim.graph.signature import Meaning
from ticktrim.market.book import book_names, mids
from ticktrim.market.labels import moves
from ticktrim.market.read import read
from ticktrim.market.ticks import TickSchema

N = np.arange(40)
TEN_MS = 1_709_546_400_000  # 2024-03-04 10:00
SECONDS_NS = (TEN_MS + 1000 * N) * 10**6
BID = (4999 + N * 2 % 5) / 100
ASK = (5001 + N * 2 % 5) / 100
BID_SIZE = N * 37 % 89 + 1
ASK_SIZE = N * 53 % 83 + 1
TOP = np.column_stack([ASK, ASK_SIZE, BID, BID_SIZE])
QUOTES = {"bid": BID, "ask": ASK, "bid_size": BID_SIZE, "ask_size": ASK_SIZE}


def noise(*names):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(len(N)).round(3) for name in names}


def lines(header, template):
    rows = zip(N, BID, ASK, BID_SIZE, ASK_SIZE, strict=True)
    cells = (
        {"s": f"{n:02}", "ms": TEN_MS + 1000 * n, "id": 4 * 10**12 + 97 * n, "b": b, "a": a, "B": bs, "A": az}
        for n, b, a, bs, az in rows
    )
    return "\n".join([*filter(None, [header]), *map(template.format_map, cells)])


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        text = content if isinstance(content, str) else pl.DataFrame(content).write_csv()
        (tmp_path / "file.csv").write_text(text, options.get("encoding", "utf-8"))
        return read(tmp_path / "file.csv", **options)

    return load


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("time,sym,bid,ask,bsize,asize", "2024.03.04D10:00:{s}.000000000,AAA,{b},{a},{B},{A}"),
        ("date,time,bid,ask,bsize,asize", "2024.03.04,0D10:00:{s}.000000000,{b},{a},{B},{A}"),
        ("DateTime,BidPrice0,OfferPrice0,BidOrderQty0,OfferOrderQty0", "2024.03.04T10:00:{s}.000,{b},{a},{B},{A}"),
        ("Local time,Ask,Bid,AskVolume,BidVolume", "04.03.2024 11:00:{s}.000 GMT+0100,{a},{b},{A},{B}"),
        ("e,u,s,b,B,a,A,T,E", "bookTicker,{id},AAA,{b},{B},{a},{A},{ms},{ms}"),
        ("", "{id},{b},{B},{a},{A},{ms},{ms}"),
        ("", "2024-03-04 10:00:{s},{a},{b},{A},{B}"),
        ("t,ap,as,bp,bs", "2024-03-04T10:00:{s}Z,{a},{A},{b},{B}"),
        ("MDDate,MDTime,Buy1Price,Buy1OrderQty,Sell1Price,Sell1OrderQty", "20240304,1000{s}000,{b},{B},{a},{A}"),
        ("", "04-Mar-2024,10:00:{s},{b},{B},{a},{A}"),
        ("", "20240304 1000{s} 0000000;{b};{B};{a};{A}"),
        ("", '{{"data": {{"s": "AAA", "b": "{b}", "B": "{B}", "a": "{a}", "A": "{A}", "T": {ms}}}}}'),
        ("合约代码,更新时间,买价一,买量一,卖价一,卖量一", "xx2405,2024-03-04 10:00:{s},{b},{B},{a},{A}"),
        ("date,time,bid,ask,bid_size,ask_size", "20240304,1000{s},{b},{a},{B},{A}"),
        ("date,time,bid,ask,bid_size,ask_size", "45355,1000{s}000,{b},{a},{B},{A}"),
        ("ms_of_day,bid_size,bid,ask_size,ask,date", "360{s}000,{B},{b},{A},{a},20240304"),
        ("date,hhmmss,bid,ask,bid_size,ask_size", "20240304,1000{s},{b},{a},{B},{A}"),
        ("time,bid,ask,bid_size,ask_size", "202403041000{s}000,{b},{a},{B},{A}"),
        ("", '{{"time": {ms}, "bid": "{b}", "ask": {a}, "bid_qty": {B}, "ask_qty": {A}}}'),
    ],
)
def test_tops_of_book(load, header, template):
    ticks = load(lines(header, template))
    assert ticks.names == book_names(1)
    np.testing.assert_array_equal(ticks.rows, TOP)
    np.testing.assert_array_equal(ticks.times_ns, SECONDS_NS)


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("timestamp,bid,ask", "{ms},{b},{a}"),
        ("timestamp,bid,ask,last,volume", "{ms},{b},{a},{b},{B}"),
        ("<DATE>\t<TIME>\t<BID>\t<ASK>\t<LAST>\t<VOLUME>\t<FLAGS>", "2024.03.04\t10:00:{s}.000\t{b}\t{a}\t\t\t6"),
        ("", "20240304 1000{s}000,{b},{a},0"),
    ],
)
def test_quotes_without_sizes_never_pass_for_a_book_with_sizes(load, header, template):
    ticks = load(lines(header, template))
    assert ticks.is_book
    np.testing.assert_array_equal(mids(ticks.rows), (BID + ASK) / 2)
    np.testing.assert_array_equal(ticks.times_ns, SECONDS_NS)
    with pytest.raises(InputError, match="ask_size_1, bid_size_1 cannot be found"):
        ticks.for_model(TickSchema(5, 4, "float64", (3,), Meaning(book_names(1))))
    with pytest.raises(InputError, match="pick them with --features"):
        ticks.for_model(TickSchema(5, 4, "float64", (3,), Meaning()))


def test_metatrader_leaves_a_price_blank_if_it_has_not_moved(load):
    ticks = load("<TIME>,<BID>,<ASK>,<FLAGS>\n10:00:00,1.5,1.7,6\n10:00:01,,1.8,4\n10:00:02,1.6,,2\n")
    assert ticks.rows[:, ::2].tolist() == [[1.7, 1.5], [1.8, 1.5], [1.8, 1.6]]


def test_sizes_under_unknown_names_are_not_dropped(load):
    with pytest.raises(InputError, match="no column for ask_size_1"):
        load({"bid": BID, "ask": ASK, "bq": BID_SIZE, "aq": ASK_SIZE})


@pytest.mark.parametrize("form", ["parquet", "ipc", "ipc_stream", "ndjson"])
@pytest.mark.parametrize("level", [list, lambda pair: {"price": pair[0], "size": pair[1]}])
def test_levels_held_as_lists(tmp_path, form, level):
    rows = book_rows()
    sides = rows.reshape(40, 3, 2, 2).transpose(2, 0, 1, 3).tolist()
    asks, bids = ([[level(pair) for pair in row if pair[1]] for row in side] for side in sides)
    getattr(pl.DataFrame({"symbol": "AAA", "bids": bids, "asks": asks}), f"write_{form}")(tmp_path / "book")
    ticks = read(tmp_path / "book")
    np.testing.assert_array_equal(ticks.rows, rows)
    assert ticks.runs == (("AAA", 0, 40),)


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_text_is_utf_8_unless_the_encoding_is_named(load, tmp_path, encoding):
    text = lines("买价一,买量一,卖价一,卖量一", "{b},{B},{a},{A}")
    np.testing.assert_array_equal(load(text, encoding=encoding).rows, TOP)
    with pytest.raises(InputError, match=r"not UTF-8 text.*--encoding"):
        read(tmp_path / "file.csv")
    with pytest.raises(InputError, match="--encoding klingon"):
        read(tmp_path / "file.csv", encoding="klingon")


def test_a_ctp_night_is_dated_by_its_own_day_and_timed_to_the_millisecond(load):
    clock = {"UpdateTime": [f"22:59:{n // 2:02}" for n in N], "UpdateMillisec": N % 2 * 500}
    ticks = load({"TradingDay": 20240305, "Volume": 52_000 + 40 * N, **clock, **QUOTES, "ActionDay": 20240304})
    np.testing.assert_array_equal(ticks.times_ns, np.datetime64("2024-03-04T22:59", "ns").astype(int) + N * 5 * 10**8)
    assert len(ticks.runs) == 1


@pytest.mark.parametrize(("first", "step_s"), [(2024030410, 3600), (202403041000, 60)])
def test_a_packed_date_with_only_an_hour_or_a_minute_is_no_epoch(load, first, step_s):
    ticks = load({"datetime": [first, first + 1], "a": [0.5, 0.7]})
    assert ticks.times_ns.tolist() == [SECONDS_NS[0], SECONDS_NS[0] + step_s * 10**9]


def test_text_that_separates_a_late_feature_is_asked_about(load):
    coin = BID_SIZE % 2
    with pytest.raises(InputError, match="coin=symbol"):
        load({"time": SECONDS_NS, "coin": np.take(["x", "y"], coin), **noise(*"abcde"), "price": BID + 900 * coin})


def test_excel_days_are_read_rightly_or_refused(load):
    days = 45355 + (36_000 + N) / 86_400
    np.testing.assert_array_equal(load({"time": days.round(10), **QUOTES}).times_ns, SECONDS_NS)
    with pytest.raises(InputError, match="time=time_excel"):
        load({"time": days.round(7), **QUOTES})


@pytest.mark.parametrize("start", [20_000, 10**9])
def test_a_running_volume_is_no_clock(load, start):
    ticks = load({"cum_volume": start + 9000 * N, **noise("spread", "imbalance")})
    assert (ticks.times_ns, ticks.names, ticks.roles["cum_volume"]) == (None, ("spread", "imbalance"), "index")


def test_an_uneven_total_as_large_as_an_epoch_is_asked_about(load):
    columns = {"turnover": 1_200_000_000 + (9 * BID_SIZE).cumsum(), **noise("a")}
    with pytest.raises(InputError, match="turnover=time or turnover=feature"):
        load(columns)
    assert load(columns, columns={"turnover": "feature"}).names == ("turnover", "a")
    np.testing.assert_array_equal(load({"Zeit": SECONDS_NS // 10**9, **noise("a")}).times_ns, SECONDS_NS)


def test_books_that_follow_each_other_without_a_clock_are_split_where_the_price_jumps(load):
    prices = {"bid": BID + 90 * (N // 20), "ask": ASK + 90 * (N // 20)}
    assert load({"permno": 10_001 + N // 20, **QUOTES, **prices}).runs == (("10001", 0, 20), ("10002", 20, 40))


def test_text_that_cuts_a_table_without_a_clock_into_blocks_is_asked_about(load):
    with pytest.raises(InputError, match="coin=symbol or coin=ignore"):
        load({"coin": np.take(["BTC", "ETH"], N // 20), **noise("a", "b")})
    assert len(load({"side": np.take(["buy", "sell"], BID_SIZE % 2), **noise("a", "b")}).runs) == 1


def test_a_spread_of_one_or_two_ticks_is_no_label(load):
    assert load({"spread": 1 + N % 2, **noise("a")}).names == ("spread", "a")


def test_features_with_the_names_of_times_and_labels_stay(load):
    ticks = load({"timestamp": SECONDS_NS, "day": 0, "stock_days": 10, **noise("t", "yield_2y", "spread")})
    assert ticks.names == ("day", "stock_days", "t", "yield_2y", "spread")


@pytest.mark.parametrize("codes", [("600001.SH", "600002.SH"), (600001, 600002)])
@pytest.mark.parametrize("which", [N % 2, N // 20])
def test_a_column_that_separates_two_books_is_the_symbol(load, codes, which):
    prices = {"bid": BID + 0.3 * which, "ask": ASK + 0.3 * which}
    seconds = N // 2 if which[1] else N % 20
    ticks = load({"time": SECONDS_NS[seconds], **QUOTES, **prices, "lot": N % 3, "code": np.take(codes, which)})
    assert ticks.runs == ((str(codes[0]), 0, 20), (str(codes[1]), 20, 40))
    np.testing.assert_array_equal(ticks.rows[:20, 2], BID[which == 0])


def test_columns_that_merely_follow_the_price_split_nothing(load):
    random = np.random.default_rng(0)
    moved = random.integers(-9, 10, 2000) * (random.random(2000) < 0.2)
    bid = 3500 + moved.cumsum()
    extras = {"last": bid, "tick": np.where(moved > 0, "up", "other"), "trades": np.abs(moved)}
    assert len(load({"bid": bid, "ask": bid + 1, "bid_size": 1, "ask_size": 2, **extras}).runs) == 1


def test_a_column_that_may_separate_two_books_is_asked_about(load):
    columns = {"time": SECONDS_NS[N // 2], **QUOTES, "feed": np.take(["x", "y"], N % 2)}
    with pytest.raises(InputError, match="feed=symbol or feed=ignore"):
        load(columns)
    assert [len(load(columns, columns={"feed": role}).runs) for role in ("symbol", "ignore")] == [2, 1]


def test_a_panel_of_features_is_split_by_its_key(load):
    ticks = load({"time": SECONDS_NS[N // 4], "permno": 10_001 + N % 4, **noise("a", "b")})
    assert (ticks.names, ticks.runs[1]) == (("a", "b"), ("10002", 10, 20))
    np.testing.assert_array_equal(ticks.rows[ticks.order, 0], noise("a")["a"])


def test_a_counter_within_each_time_numbers_the_symbols(load):
    ticks = load({"time_id": N // 10, "investment_id": N % 10, **noise("a")})
    assert (ticks.names, len(ticks.runs), ticks.runs[1]) == (("a",), 10, ("1", 4, 8))


def test_a_number_that_separates_wandering_features_is_asked_about_but_a_bucket_or_an_hour_is_not(load):
    random = np.random.default_rng(0)
    firm = random.integers(3, size=2000)
    flow = random.standard_normal(2000)
    with pytest.raises(InputError, match="firm=symbol"):
        load({"mid": 100 * firm + flow.cumsum() / 10, "firm": firm + 10})
    minutes = np.arange(2000)
    columns = {"flow": flow, "bucket": (5 * flow).round(), "hour": minutes // 60 % 24, "minute": minutes % 60}
    assert load(columns).names == tuple(columns)


def test_a_third_price_is_not_taken_for_a_size(load):
    assert not load(lines("", "{ms},{b},{b},{a},{A}")).is_book


def test_a_date_that_cannot_be_read_is_never_dropped(load):
    with pytest.raises(InputError, match="'20,240,304' is not a time"):
        load(lines("date,time,bid,ask", '"20,240,304",10:00:{s},{b},{a}'))


def test_databento_json_is_scaled_and_split_like_its_csv(load):
    level = {"bid_px": "49990000000", "ask_px": "50010000000", "bid_sz": 3, "ask_sz": 4}
    records = [{"ts_recv": str(SECONDS_NS[n]), "hd": {"instrument_id": n % 2}, "levels": [level]} for n in range(4)]
    ticks = load(json.dumps(records))
    assert (ticks.rows.tolist(), len(ticks.runs)) == ([[50.01, 4, 49.99, 3]] * 4, 2)


def test_a_column_at_which_the_clock_restarts_is_a_run(load):
    ticks = load({"stock_id": N % 2, "time_id": 5 + 6 * (N // 20), "seconds_in_bucket": N % 20 // 2 * 3, **QUOTES})
    assert ticks.runs == (("0", 0, 10), ("1", 10, 20), ("0", 20, 30), ("1", 30, 40))
    assert ticks.times_ns[:2].tolist() == [0, 3 * 10**9]
    np.testing.assert_array_equal(ticks.rows[ticks.order], TOP)


RESPONDERS = {"date_id": N // 20, "time_id": N % 20 // 2, "symbol_id": N % 2, "weight": 1.5 + N % 2}
RESPONDERS |= noise("feature_00", "feature_01", "responder_0")
SEQUENCES = {"seq_ix": N // 20, "step_in_seq": N % 20, "need_prediction": N % 20 // 10, **noise("p0", "v0", "t0", "t1")}
FUTURES = noise("spread", "next_mid", "mid_t+10", "ret_lead_5", "return_ahead_10s", "direction", "ofi")


@pytest.mark.parametrize(
    ("columns", "doubtful", "features", "names", "runs"),
    [
        (RESPONDERS, r"weight, responder_0 .*'feature_\*'", ["feature_*"], ("feature_00", "feature_01"), 4),
        (SEQUENCES, ": need_prediction, t0, t1 ", ["v*", "p0"], ("v0", "p0"), 2),
        (FUTURES, r"next_mid, mid_t\+10, ret_lead_5, return_ahead_10s, direction", ["ofi"], ("ofi",), 1),
    ],
)
def test_possible_targets_stop_the_reading_until_the_inputs_are_picked(load, columns, doubtful, features, names, runs):
    with pytest.raises(InputError, match=doubtful):
        load(columns)
    for ticks in (load(columns, features=features), load(columns, meaning=Meaning(names))):
        assert (ticks.names, len(ticks.runs), ticks.times_ns) == (names, runs, None)
        assert list(ticks.roles) == list(columns)
        assert ticks.rows[0].tolist() == [columns[name][0] for name in names]


def test_choices_are_kept_in_a_file_a_model_or_the_data_itself(load, tmp_path):
    choice = {"responder_0": "target", "weight": "ignore"}
    (tmp_path / "roles.toml").write_text('features = ["feature_*"]\n[columns]\nresponder_0 = "target"\n')
    pl.DataFrame(RESPONDERS).write_parquet(tmp_path / "own", metadata={"ticktrim.columns": json.dumps(choice)})
    for ticks in (
        load(RESPONDERS, roles=tmp_path / "roles.toml"),
        load(RESPONDERS, meaning=Meaning(columns=tuple(choice.items()))),
        read(tmp_path / "own"),
    ):
        assert ticks.names == ("feature_00", "feature_01")
        np.testing.assert_array_equal(ticks.targets[ticks.order], RESPONDERS["responder_0"])
    (tmp_path / "roles.toml").write_text("feature = 1")
    with pytest.raises(InputError, match="unknown field `feature`"):
        load(RESPONDERS, roles=tmp_path / "roles.toml")


def test_nan_passes_only_for_a_model_that_takes_it(load):
    np.testing.assert_array_equal(load("a,b\n1.5,\n2.5,3\n", allow_nan=True).rows, [[1.5, np.nan], [2.5, 3]])
    with pytest.raises(InputError, match="infinite"):
        load("a,b\n1.5,inf\n2.5,3\n", allow_nan=True)


@pytest.mark.parametrize("gap", ["\xa0", "\u202f", " ", "'"])
def test_rows_with_grouped_thousands_are_no_title(load, gap):
    rows = [f"AAA;1{gap}249,99;1{gap}250,01;2{gap}100;8{gap}400"] * 11 + [f"AAA;1{gap}249,99;1{gap}250,01;7;5"] * 13
    ticks = load("\n".join(["symbol;bid;ask;bid_size;ask_size", *rows]))
    assert ticks.rows.tolist() == [[1250.01, 8400, 1249.99, 2100]] * 11 + [[1250.01, 5, 1249.99, 7]] * 13


def test_a_header_is_never_found_by_dropping_rows(load):
    with pytest.raises(InputError, match="line 2"):
        load("a,b,c\n1 EUR,2 EUR,3 EUR\n4 EUR,5 EUR,6 EUR\n" + "7,8,9\n" * 5)


def test_a_price_of_zero_far_from_the_market_moves_no_mid_and_no_label(load):
    ticks = load({**QUOTES, "bid": np.where(N < 2, 0, BID)})
    np.testing.assert_array_equal(mids(ticks.rows), np.where(N < 2, np.nan, (BID + ASK) / 2))
    assert np.nanmax(np.abs(moves(ticks.rows, ticks.runs, 3))) < 0.001


def test_hftbacktest_events_are_refused(tmp_path):
    fields = [("ev", "u8"), ("exch_ts", "i8"), ("px", "f8"), ("qty", "f8"), ("order_id", "u8"), ("fval", "f8")]
    np.save(tmp_path / "events.npy", np.ones(40, fields))
    with pytest.raises(InputError, match="order events"):
        read(tmp_path / "events.npy")
