"""What vendors and people call their columns. A new vendor or spelling is an entry here."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache


@dataclass(frozen=True)
class FileLayout:
    """One vendor's or data set's conventions: how to recognise its files, and how to read their prices."""

    name: str
    marks: tuple[str, ...] = ()  # columns that together identify it
    time: str | None = None  # the one of its clocks that says when a tick arrived
    price_unit: float = 1.0  # whole-number prices count this many to the currency unit,
    scaled_from: float = 0.0  # if they are typically at least this large
    empty_price: float = math.inf  # stands for an empty level, with either sign
    export_instead: str | None = None  # set if it holds no snapshots
    consolidated: bool = False  # one book across venues: a venue column only says where a trade took place
    marks_event_ends: bool = False  # its flags say which rows complete an event
    blank_is_unchanged: bool = False  # a row holds only the prices that moved

    def fits(self, names: Iterable[str]) -> bool:
        return set(map(name_key, self.marks)) <= set(map(name_key, names))


_DATABENTO = "the MBP-10 or MBP-1 schema"
_TARDIS = "book_snapshot_5, book_snapshot_25 or quotes"

LOBSTER = FileLayout("LOBSTER", price_unit=1e4, empty_price=9_999_999_999)
LOBSTER_MESSAGES = FileLayout(
    "LOBSTER order events (a message file)",
    ("type", "orderid", "size", "price", "direction"),
    export_instead="the orderbook file, and keep this one beside it for its times",
)
DATABENTO = FileLayout(
    "Databento", ("bid_px_00", "ask_sz_00"), "ts_recv", 1e9, scaled_from=1e6, empty_price=2.0**63, marks_event_ends=True
)
BOOK = FileLayout("book")
FEATURES = FileLayout("features")
CHOSEN_FEATURES = FileLayout("chosen features")  # by the user or the model
FI2010 = FileLayout("FI-2010")

# The first whose marks are all present applies.
VENDORS = (
    FileLayout("Databento MBO order events", ("ts_event", "action", "order_id"), export_instead=_DATABENTO),
    replace(DATABENTO, marks=(*DATABENTO.marks, "bid_pb_00"), consolidated=True),
    DATABENTO,
    replace(DATABENTO, marks=("levels[0].bid_px", "ts_recv")),
    FileLayout("Databento trades or bars", ("ts_event", "rtype", "publisher_id"), export_instead=_DATABENTO),
    FileLayout("Tardis incremental book updates", ("is_snapshot", "side", "price"), export_instead=_TARDIS),
    FileLayout("Tardis trades", ("local_timestamp", "side", "price", "amount"), export_instead=_TARDIS),
    FileLayout("Tardis", ("exchange", "symbol", "timestamp", "local_timestamp"), "local_timestamp"),
    FileLayout("MetaTrader", ("<bid>", "<ask>", "<flags>"), blank_is_unchanged=True),
    LOBSTER_MESSAGES,
    *(  # one order, trade or level per row
        FileLayout("order events, trades or book updates", marks, export_instead="book snapshots")
        for marks in (("side", "price"), ("side", "px"), ("order_id", "price"), ("order_id", "px"))
    ),
)

LOBSTER_FILE = re.compile(r"(.+)_(\d{4}-\d\d-\d\d)_\d+_\d+_(orderbook|message)_\d+", re.IGNORECASE)

# FI-2010: the normalised book, 104 derived features that models do not use, and five sets of labels.
FI2010_WIDTH = 149
FI2010_LEVELS = 10
FI2010_HORIZONS = (10, 20, 30, 50, 100)

# Whole names, compared by `letters`, best first.
TIMES = (
    *("time", "timestamp", "datetime", "ts", "tsrecv", "localtimestamp", "localtime", "localts", "recvtime"),
    *("tsevent", "transacttime", "eventtime", "exchangetime", "exchtime", "exchts", "epoch", "unixtime"),
)
SHORT_TIMES = ("t", "seconds", "sec", "clock", "hhmmss")  # features have these names too, so the values must agree
DATES = ("date", "actionday", "tradedate", "tradingdate", "tradingday")  # a night session's trading day is the next
RUNS = ("dateid", "runid")
SYMBOLS = (
    *("symbol", "ticker", "sym", "instrument", "contract", "security", "ric", "pair", "asset", "stock"),
    *("product", "symbolid", "instrumentid", "securityid", "secid", "stockid", "assetid", "productid"),
)
VENUES = ("exchange", "venue", "market", "publisherid", "ex")
LABELS = ("label", "labels", "target", "y", "class")
INDEX = re.compile(
    r"|#|unnamed: ?\d+|__index_level_\d+__|index|idx|id|n[or]\.?|(row|seq|sequence)[ _]?(id|n[or]|num|number)?",
    re.IGNORECASE,
)
# A column with one of these words in its name tells the time or the future.
TIME_WORDS = {"time", "timestamp", "datetime", "date", "ts", "epoch"}
LABEL_WORDS = {"label", "labels", "target", "targets", "y", "fwd", "forward", "future"}
# These may stand for the future, a key or a feature, as in queue_ahead, so the user is asked.
_DOUBTFUL_WORDS = {"next", "ahead", "lead", "responder", "resp", "prediction", "outcome", "direction", "id"}

_ABBREVIATIONS = (  # Binance's and Alpaca's, which mean this only when they come together
    {"s": "symbol", "b": "bid", "B": "bid_size", "a": "ask", "A": "ask_size"},
    {"bp": "bid", "bs": "bid_size", "ap": "ask", "as": "ask_size"},
)
_CHINESE = str.maketrans(
    {"申": "", "买": "bid_", "卖": "ask_", "价": "price_", "量": "size_"}
    | {numeral: str(level) for level, numeral in enumerate("一二三四五六七八九十", 1)}
)

_SIDES = {"ask": "asks?|offers?|ofr", "bid": "bids?"}
_SIZES = "sizes?|siz|sz|qtys?|quantity|volumes?|vol|amounts?|amt"
_FIELDS = {"price": "prices?|px|prc|pr|p", "size": f"(?:order)?(?:{_SIZES})|[qvs]"}
_NUMBERED_SIDES = {"ask": "sell|a", "bid": "buy|b"}  # only with a field and a level: buy_volume is a flow
_LEVEL = "(?:best|top|levels?|lvl|lv|l)?"


def _spellings(sides: dict[str, str], bare_price: bool) -> list[tuple[re.Pattern[str], int]]:
    patterns = []
    for side, side_words in enumerate(sides.values()):
        for field, field_words in enumerate(_FIELDS.values()):
            optional = "?" if bare_price and field == 0 else ""
            either_order = f"(?:{side_words}){_LEVEL}(?:{field_words}){optional}|(?:{field_words})(?:{side_words})"
            patterns.append((re.compile(f"{_LEVEL}(?:{either_order}){_LEVEL}"), 2 * side + field))
    return patterns


_ANY_LEVEL = [*_spellings(_SIDES, bare_price=True), (re.compile("asize?"), 1), (re.compile("bsize?"), 3)]
_NUMBERED = _ANY_LEVEL + _spellings(_NUMBERED_SIDES, bare_price=False)


def plain_names(names: Sequence[str]) -> list[str]:
    """Abbreviations and the Chinese exchanges' names, in the words that the rules here know."""
    for meanings in _ABBREVIATIONS:
        if set(meanings) <= set(names):
            return [meanings.get(name, name) for name in names]
    return ["symbol" if name.endswith("代码") else name.translate(_CHINESE) for name in names]


def is_doubtful(name: str) -> bool:
    return bool(_DOUBTFUL_WORDS.intersection(words(name)) or re.search(r"t ?\+ ?\d|^[ty]_?\d+$", name, re.IGNORECASE))


@lru_cache(4096)
def name_key(name: str) -> str:
    """Names that differ only in letter case, spaces or underscores are the same, but x_1_11 is not x_11_1."""
    return " ".join(re.findall(r"\d+|[^\s_]", name.casefold()))


@lru_cache(4096)
def letters(name: str) -> str:
    return "".join(filter(str.isalpha, name.casefold()))


def words(name: str) -> list[str]:
    """'localTime_ns' is local, time, ns. A number keeps its unit: 'yield_2y' is yield, 2y."""
    return [word.lower() for word in re.findall(r"\d+[a-zA-Z]\b|\d+[a-z]+|[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


@lru_cache(4096)
def book_cell(name: str) -> tuple[int | None, int] | None:
    """The level as the file numbers it, and the place in book.FIELDS. None if this is no book column."""
    levels = re.findall(r"\d+", name)
    if len(levels) > 1:
        return None
    for pattern, field in _NUMBERED if levels else _ANY_LEVEL:
        if pattern.fullmatch(letters(name)):
            return int(levels[0]) if levels else None, field
    return None
