from collections import Counter

from ticktrim.client.spread import home_of

SYMBOLS = [f"S{number}" for number in range(3000)]
ADDRESSES = ["a:1", "a:2", "b:1"]


def test_homes_are_even_and_a_replica_that_is_removed_moves_only_its_own_symbols():
    before = {symbol: home_of(symbol, ADDRESSES) for symbol in SYMBOLS}
    assert min(Counter(before.values()).values()) > 900
    moved = {symbol for symbol in SYMBOLS if home_of(symbol, ["b:1", "a:1"]) != before[symbol]}
    assert moved == {symbol for symbol in SYMBOLS if before[symbol] == "a:2"}
