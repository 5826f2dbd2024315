"""The same book gives the same arrays, whoever wrote it."""

import gzip
from datetime import date
from types import SimpleNamespace

import databento_dbn as dbn
import numpy as np
import polars as pl
import pytest

from tests.market.books import book_frame, book_rows, timed, times_ns, write_fi2010
from ticktrim.errors import InputError
from ticktrim.market.book import book_names
from ticktrim.market.read import read
from ticktrim.market.summary import summarise
from ticktrim.market.table import zstd

ROWS = book_rows(levels=10)
DAY = date(2012, 6, 21)
LOBSTER = "AAPL_2012-06-21_34200000_57600000_{}_10.csv"


def spelt(templates, first):
    return [template.format(level + first) for level in range(10) for template in templates.split(",")]


def assert_is_the_book(ticks, with_times=True):
    assert ticks.names == book_names(10)
    assert ticks.rows.dtype == np.float64 and ticks.rows.flags.c_contiguous
    np.testing.assert_array_equal(ticks.rows, ROWS)
    np.testing.assert_array_equal(ticks.times_ns, times_ns() if with_times else None)


@pytest.mark.parametrize(
    ("templates", "first"),
    [
        ("ask_price_{},ask_size_{},bid_price_{},bid_size_{}", 1),
        ("offer_price_{},offer_quantity_{},bid_price_{},bid_quantity_{}", 0),
        ("ask{},askSize{},bid{},bidSize{}", 1),
        ("Ask {} Price,Ask {} Volume,Bid {} Price,Bid {} Volume", 1),
        ("L{}-AskPx,L{}-AskQty,L{}-BidPx,L{}-BidQty", 1),
        ("ap{},av{},bp{},bv{}", 1),
        ("PRICE_ASK_{},VOLUME_ASK_{},PRICE_BID_{},VOLUME_BID_{}", 0),
        ("asks[{}].price,asks[{}].amount,bids[{}].price,bids[{}].amount", 0),
    ],
)
@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_spellings_in_alphabetical_order(tmp_path, templates, first, form):
    frame = timed(book_frame(ROWS, spelt(templates, first)))
    getattr(frame[sorted(frame.columns)], f"write_{form}")(tmp_path / "book")
    assert_is_the_book(read(tmp_path / "book"))


@pytest.mark.parametrize("pack", [gzip.compress, zstd.compress])
@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_packed_files(tmp_path, pack, form):
    getattr(timed(book_frame(ROWS)), f"write_{form}")(tmp_path / "plain")
    (tmp_path / "packed").write_bytes(pack((tmp_path / "plain").read_bytes()))
    assert_is_the_book(read(tmp_path / "packed"))


def write_lobster(path, header=""):
    cells = ROWS.copy()
    cells[:, 0::2] = np.where(ROWS[:, 1::2] > 0, np.round(ROWS[:, 0::2] * 1e4), [9999999999, -9999999999] * 10)
    np.savetxt(path, cells, "%d", ",", header=header, comments="")


def write_messages(path, rows=40):
    path.write_text("".join(f"{34200 + row / 8},1,{row},5,5850000,-1\n" for row in range(rows)))


@pytest.mark.parametrize("header", ["", ",".join(book_names(10)), ",".join(f"c{at}" for at in range(40))])
def test_lobster_with_its_messages(tmp_path, header):
    write_lobster(tmp_path / LOBSTER.format("orderbook"), header)
    write_messages(tmp_path / LOBSTER.format("message"))
    ticks = read(str(tmp_path / "*.csv"))
    assert_is_the_book(ticks)
    assert ticks.runs == (("AAPL", 0, 40),)


@pytest.mark.parametrize("header", ["", ",".join(book_names(10))])
def test_lobster_renamed_and_alone(tmp_path, header):
    write_lobster(tmp_path / "book.csv", header)
    assert_is_the_book(read(tmp_path / "book.csv"), with_times=False)


@pytest.mark.parametrize("index", ["", "index", "Unnamed: 0"])
def test_lobster_messages_behind_an_index_column(tmp_path, index):
    write_lobster(tmp_path / LOBSTER.format("orderbook"))
    lines = [f"{row},{34200 + row / 8},1,{row},5,5850000,-1\n" for row in range(40)]
    (tmp_path / LOBSTER.format("message")).write_text(f"{index},time,type,id,size,price,direction\n" + "".join(lines))
    assert_is_the_book(read(tmp_path / LOBSTER.format("orderbook")))


@pytest.mark.parametrize(
    "messages",
    [
        {"time": 34200.5 + np.arange(30)},
        {"time": times_ns(30), "type": 1, "order_id": 7, "size": 5, "price": 5850000, "direction": -1},
    ],
)
def test_lobster_joined_to_its_messages(tmp_path, messages):
    rows = ROWS[10:]  # no empty level gives it away
    book_frame((rows * ([1e4, 1] * 20)).round()).with_columns(**messages).write_csv(tmp_path / "book.csv")
    np.testing.assert_array_equal(read(tmp_path / "book.csv").rows, rows)


@pytest.mark.parametrize("repeats", [False, True])
def test_unnumbered_columns_are_the_top_unless_they_repeat_it(tmp_path, repeats):
    top = ["Ask", "Ask Size", "Bid", "Bid Size"]
    numbered = spelt(",".join(f"{name}.{{}}" for name in top), 1)
    frame = book_frame(np.hstack([ROWS[:, :4], ROWS]) if repeats else ROWS, [*top, *numbered][: 44 if repeats else 40])
    timed(frame).write_csv(tmp_path / "book.csv")
    assert_is_the_book(read(tmp_path / "book.csv"))


@pytest.mark.parametrize("form", ["dbn", "csv"])
def test_a_consolidated_book_is_not_split_by_where_its_trades_took_place(tmp_path, form):
    level = dbn.ConsolidatedBidAskPair(bid_px=10**9, ask_px=2 * 10**9, bid_sz=3, ask_sz=4)
    event = {"price": 1, "size": 1, "action": dbn.Action.TRADE, "side": dbn.Side.BID, "levels": level}
    records = [
        dbn.CMBP1Msg(rtype=dbn.RType.CMBP_1, publisher_id=venue, instrument_id=38, ts_event=at, ts_recv=at, **event)
        for venue, at in zip((30, 22, 30), times_ns(3).tolist(), strict=True)
    ]
    kinds = {"stype_in": dbn.SType.RAW_SYMBOL, "stype_out": dbn.SType.INSTRUMENT_ID, "schema": dbn.Schema.CMBP_1}
    content = dbn.Metadata(dataset="OPRA.PILLAR", start=0, **kinds).encode() + b"".join(map(bytes, records))
    with (tmp_path / "book").open("wb") as file:
        transcoder = dbn.Transcoder(file, dbn.Encoding(form), dbn.Compression.NONE)
        transcoder.write(content)
        transcoder.flush()
    ticks = read(tmp_path / "book")
    assert (ticks.runs, ticks.rows.tolist()) == ((("38", 0, 3),), [[2, 4, 1, 3]] * 3)


def test_a_message_file_of_another_length_is_refused(tmp_path):
    write_lobster(tmp_path / LOBSTER.format("orderbook"))
    write_messages(tmp_path / LOBSTER.format("message"), rows=39)
    with pytest.raises(InputError, match=r"40 rows but its message file .* has 39"):
        read(tmp_path / LOBSTER.format("orderbook"))


def test_whole_number_prices_are_not_taken_for_lobster(tmp_path):
    rows = np.tile([70_200.0, 5, 70_100, 7], (40, 1))
    timed(book_frame(rows).cast(pl.Int64)).write_csv(tmp_path / "won.csv")
    np.testing.assert_array_equal(read(tmp_path / "won.csv").rows, rows)


def dbn_bytes(flags=(0,) * 40):
    def record(time_ns, row, flags):
        def fixed(price, size):
            return round(price * 1e9) if size else dbn.UNDEF_PRICE

        levels = [
            dbn.BidAskPair(bid_px=fixed(bid, bids), ask_px=fixed(ask, asks), bid_sz=int(bids), ask_sz=int(asks))
            for ask, asks, bid, bids in row.reshape(-1, 4)
        ]
        event = {"price": 1, "size": 1, "action": dbn.Action.ADD, "side": dbn.Side.BID, "depth": 0}
        return dbn.MBP10Msg(1, 38, ts_event=time_ns - 999, ts_recv=time_ns, levels=levels, flags=flags, **event)

    kinds = {"stype_in": dbn.SType.RAW_SYMBOL, "stype_out": dbn.SType.INSTRUMENT_ID, "schema": dbn.Schema.MBP_10}
    mappings = [
        SimpleNamespace(raw_symbol=name, intervals=[SimpleNamespace(start_date=start, end_date=end, symbol="38")])
        for name, start, end in (("OLD", date(2012, 6, 20), DAY), ("AAPL", DAY, date(2012, 6, 22)))
    ]
    metadata = dbn.Metadata(dataset="XNAS.ITCH", start=int(times_ns()[0]), mappings=mappings, **kinds)
    return metadata.encode() + b"".join(map(bytes, map(record, times_ns().tolist(), ROWS, flags)))


def test_dbn(tmp_path):
    (tmp_path / "book.dbn.zst").write_bytes(zstd.compress(dbn_bytes()))
    ticks = read(tmp_path / "book.dbn.zst")
    assert_is_the_book(ticks)
    assert ticks.runs == (("AAPL", 0, 40),)


@pytest.mark.parametrize("between_records", [False, True])
def test_dbn_cut_short(tmp_path, between_records):
    unfinished_frame = zstd.ZstdCompressor().compress(dbn_bytes(), zstd.ZstdCompressor.FLUSH_BLOCK)
    (tmp_path / "book.dbn").write_bytes(unfinished_frame if between_records else dbn_bytes()[:-100])
    with pytest.raises(InputError, match="cut short"):
        read(tmp_path / "book.dbn")


@pytest.mark.parametrize("pretty", [True, False])
def test_databento_csv(tmp_path, pretty):
    with (tmp_path / "book.csv").open("wb") as file:
        transcoder = dbn.Transcoder(file, dbn.Encoding.CSV, dbn.Compression.NONE, pretty_px=pretty, pretty_ts=pretty)
        transcoder.write(dbn_bytes())
        transcoder.flush()
    assert_is_the_book(read(tmp_path / "book.csv"))


@pytest.mark.parametrize("form", ["dbn", "csv"])
def test_databento_rows_in_the_middle_of_an_event_are_no_ticks(tmp_path, form):
    ends = np.arange(40) % 4 != 1
    with (tmp_path / "book").open("wb") as file:
        transcoder = dbn.Transcoder(file, dbn.Encoding(form), dbn.Compression.NONE)
        transcoder.write(dbn_bytes(np.where(ends, 130, 2).tolist()))
        transcoder.flush()
    ticks = read(tmp_path / "book")
    np.testing.assert_array_equal(ticks.rows, ROWS[ends])
    np.testing.assert_array_equal(ticks.times_ns, times_ns()[ends])
    assert "10 rows without F_LAST" in ticks.notes[0]
    assert_is_the_book(read(tmp_path / "book", columns={"flags": "ignore"}))


def test_tardis_is_timed_by_arrival(tmp_path):
    frame = book_frame(ROWS, spelt("asks[{}].price,asks[{}].amount,bids[{}].price,bids[{}].amount", 0))
    micros = pl.Series(times_ns() // 1000)
    front = {"exchange": pl.lit("x"), "symbol": pl.lit("BTC"), "timestamp": micros - 7, "local_timestamp": micros}
    frame.with_columns(**front).write_csv(tmp_path / "book.csv")
    ticks = read(tmp_path / "book.csv")
    assert_is_the_book(ticks)
    assert ticks.runs == (("BTC", 0, 40),)


def test_a_book_as_an_array(tmp_path):
    np.save(tmp_path / "book.npy", ROWS)
    assert_is_the_book(read(tmp_path / "book.npy"), with_times=False)


def test_other_names_are_mapped(tmp_path):
    timed(book_frame(ROWS, spelt("Brief{},BriefN{},Geld{},GeldN{}", 1)), "Zeit").write_csv(tmp_path / "book.csv")
    columns = {"Brief*": "ask_price_*", "BriefN*": "ask_size_*", "Geld*": "bid*", "GeldN*": "bid_size_*"}
    assert_is_the_book(read(tmp_path / "book.csv", columns={**columns, "zeit": "time"}))
    with pytest.raises(InputError, match="--columns names 'time'"):
        read(tmp_path / "book.csv", columns={**columns, "time": "Zeit"})


def test_fi2010_labels_run_from_down_to_up(tmp_path):
    lines = write_fi2010(tmp_path / "Train_Dst.txt")
    np.savetxt(tmp_path / "transposed.csv", lines.T, delimiter=",")
    for ticks in (read(tmp_path / "Train_Dst.txt"), read(tmp_path / "transposed.csv")):
        assert not ticks.is_book
        np.testing.assert_allclose(ticks.rows, lines[:40].T, rtol=1e-6)
        for horizon, line in zip((10, 20, 30, 50, 100), lines[144:], strict=True):
            assert ticks.labels_by_horizon[horizon].tolist() == [{1: 2, 2: 1, 3: 0}[label] for label in line]
        np.testing.assert_array_equal(ticks.labels, ticks.labels_by_horizon[10])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ts_event,action,side,price,size,order_id\n1,A,B,5.5,1,7\n", "Databento MBO.*MBP-10"),
        ("timestamp,is_snapshot,side,price,amount\n1,true,ask,5.5,1\n", "Tardis incremental.*book_snapshot_5"),
        ("34200.1,1,16113575,18,5853300,1\n34200.2,3,16113575,18,5853300,-1\n", "LOBSTER order events.*orderbook"),
        ("time,side,price,qty\n1,buy,5.5,1\n", "order events.*book snapshots"),
        ("bid1,ask1,bidSize1\n5.5,5.6,1\n", "no column for ask_size_1"),
        ("bid1,ask1,bidSize1,askSize1,bid3,ask3,bidSize3,askSize3\n5,6,1,1,3,8,1,1\n", "no column for ask_price_2"),
        ("bid,ask,bid_size,ask_size,bid_qty\n5.5,5.6,1,1,1\n", "both a level's bid_size"),
        ("bid,ask,bid_size,ask_size\n" + "5.6,5.5,1,1\n" * 20, "the bid is above the ask in 100%"),
    ],
)
def test_what_is_no_book_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "file.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "file.csv")


@pytest.mark.parametrize(
    ("pattern", "rows", "levels", "near"),
    [
        ("cme/gold*", 257_891, 5, 1995),
        ("cme/xet*", 232_499, 5, 1856),
        ("binance/*", 44_595, 10, 61_700),
        ("lobster/AAPL*orderbook_10.csv", 999, 10, 585),
        ("lobster/AAPL*orderbook_1.csv", 118_497, 1, 583),
        ("lobster/AMZN*", 57_515, 1, 223),
        ("databento/AAPL*", 4925, 10, 234),
        ("databento/futures*", 2168, 1, 5529),
        ("databento/*v1*", 2, 10, 3720),
        ("databento/*v3*", 2, 10, 3720),
        ("tardis/*snapshot*", 10, 5, 11_657),
        ("tardis/*quotes*", 10, 1, 8629),
    ],
)
def test_real_snapshots(real_data, pattern, rows, levels, near):
    facts = summarise(read(real_data / "market" / pattern))
    assert (facts["rows"], facts["levels"], facts["runs"], facts["crossed_rows"]) == (rows, levels, 1, 0)
    assert facts["mean_mid"] == pytest.approx(near, rel=0.005)
    assert not [note for note in facts["notes"] if "F_LAST" not in note]


@pytest.mark.parametrize("name", ["futures_mbp-1", "test_data.mbp-10.v1", "test_data.mbp-10.v3"])
def test_real_dbn_agrees_with_databentos_own_csv(real_data, tmp_path, name):
    path = real_data / "market" / "databento" / f"{name}.dbn.zst"
    with (tmp_path / "book.csv").open("wb") as file:
        transcoder = dbn.Transcoder(file, dbn.Encoding.CSV, dbn.Compression.NONE)
        transcoder.write(zstd.open(path).read())
        transcoder.flush()
    binary, text = read(path), read(tmp_path / "book.csv")
    np.testing.assert_array_equal(binary.rows, text.rows)
    np.testing.assert_array_equal(binary.times_ns, text.times_ns)
    assert binary.runs == text.runs


@pytest.mark.parametrize("pattern", ["databento/*mbo*", "tardis/*incremental*", "lobster/AMZN*message*"])
def test_real_event_files_are_refused(real_data, pattern):
    with pytest.raises(InputError, match="not book snapshots"):
        read(real_data / "market" / pattern)
