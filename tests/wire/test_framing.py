import gzip
import itertools
import zlib
from urllib.parse import unquote

import pytest
from grpc import StatusCode
from hypothesis import given
from hypothesis import strategies as st

from ticktrim.wire.framing import MessageReader, StatusError, framed, parse_timeout_s, trailers

LIMIT = 300
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress}


def prefixed(flag, body):
    return bytes([flag]) + len(body).to_bytes(4, "big") + body


def read_all(data, cuts, encoding="identity"):
    """The messages, and the status that ended them if any, when `data` comes in pieces."""
    inbox = bytearray()
    reader = MessageReader(inbox, LIMIT, encoding)
    messages = []
    for start, stop in itertools.pairwise([0, *sorted(cuts), None]):
        inbox += data[start:stop]
        try:
            if start % 2 and (alone := reader.take_if_alone()) is not None:
                assert not inbox
                messages.append(alone)
            messages += iter(reader.take, None)
        except StatusError as error:
            return messages, error.status
    assert reader.taken + len(inbox) == len(data)
    return messages, None


CUTS = st.lists(st.integers(0, 600))


@given(st.lists(st.tuples(st.binary(max_size=200), st.booleans())), CUTS, st.sampled_from(list(COMPRESSORS)))
def test_messages_come_out_whole_however_they_are_cut_or_compressed(sent, cuts, encoding):
    data = b"".join(prefixed(1, COMPRESSORS[encoding](body)) if packed else framed(body) for body, packed in sent)
    assert read_all(data, cuts, encoding) == ([body for body, _ in sent], None)


PIECES = st.binary(max_size=8) | st.builds(prefixed, st.integers(0, 2), st.binary(max_size=20))


@given(st.lists(PIECES).map(b"".join), CUTS, st.sampled_from(["identity", "gzip", "snappy"]))
def test_any_bytes_give_a_true_prefix_of_messages_and_at_most_a_status(data, cuts, encoding):
    messages, status = read_all(data, cuts, encoding)
    assert (messages, status) == read_all(data, [], encoding)
    assert data.startswith(b"".join(prefixed(0, message) for message in messages))


@given(st.binary(min_size=1, max_size=100), st.integers(1, 18))
def test_a_cut_or_padded_compressed_message_is_refused(body, count):
    packed = gzip.compress(body)
    for damaged in (packed[:-count], packed + bytes(count)):
        assert read_all(prefixed(1, damaged), [], "gzip") == ([], StatusCode.INTERNAL)


def test_the_limit_holds_before_a_message_has_come_and_after_it_is_decompressed():
    assert read_all(framed(bytes(LIMIT)), []) == ([bytes(LIMIT)], None)
    assert read_all(framed(bytes(LIMIT + 1))[:5], []) == ([], StatusCode.RESOURCE_EXHAUSTED)
    assert read_all(prefixed(1, gzip.compress(bytes(LIMIT))), [], "gzip") == ([bytes(LIMIT)], None)
    assert read_all(prefixed(1, gzip.compress(bytes(LIMIT + 1))), [], "gzip") == ([], StatusCode.RESOURCE_EXHAUSTED)


@given(st.binary(max_size=LIMIT))
def test_a_message_is_alone_only_if_it_is_whole_plain_and_all_there_is(body):
    assert MessageReader(bytearray(framed(body)), LIMIT).take_if_alone() == body
    assert MessageReader(bytearray(framed(body)), len(body) - 1).take_if_alone() is None
    for data in (framed(body)[:-1], framed(body) + b"\0", prefixed(1, body)):
        assert MessageReader(bytearray(data), LIMIT).take_if_alone() is None


def test_an_unknown_encoding_matters_only_to_a_compressed_message():
    assert read_all(framed(b"a") + prefixed(1, b"b"), [], "snappy") == ([b"a"], StatusCode.UNIMPLEMENTED)


def test_timeouts():
    wanted = {"2H": 7200, "3M": 180, "4S": 4, "5m": 0.005, "6u": 6e-6, "99999999n": 0.099999999}
    assert {text: parse_timeout_s(text) for text in wanted} == pytest.approx(wanted)
    for text in ("", "5", "m", "-1S", "1.5S", "123456789S", "1s", "²S"):
        with pytest.raises(StatusError):
            parse_timeout_s(text)


@given(st.text(min_size=1, max_size=100))
def test_any_details_travel_as_visible_ascii(details):
    fields = trailers(StatusCode.NOT_FOUND, details)
    assert fields["grpc-status"] == "5" and unquote(fields["grpc-message"]) == details
    assert all("!" <= character <= "~" for character in fields["grpc-message"])
