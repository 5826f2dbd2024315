"""What gRPC adds to HTTP/2: a prefix on each message, a timeout among the headers, and a status in the trailers."""

import re
import struct
import zlib
from urllib.parse import quote, unquote

from grpc import StatusCode

CONTENT_TYPE = "application/grpc"
ENCODINGS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}  # as zlib's `wbits`

_PREFIX = struct.Struct(">BI")  # whether the message is compressed, and its length
_PREFIX_BYTES = _PREFIX.size
_pack_prefix = _PREFIX.pack
_unpack_prefix = _PREFIX.unpack_from
_SECONDS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_UNESCAPED = "".join(chr(code) for code in range(ord("!"), ord("~") + 1) if chr(code) != "%")
_LONGEST_DETAILS = 600  # characters: even as 12 escaped bytes each, they fit the 8 KiB that clients allow trailers


class StatusError(Exception):
    """Ends a call with a status other than OK."""

    def __init__(self, status: StatusCode, details: str) -> None:
        super().__init__(details)
        self.status = status


def framed(message: bytes) -> bytes:
    return _pack_prefix(False, len(message)) + message


class MessageReader:
    """Takes whole messages from the front of `inbox`, however its bytes were cut on the way."""

    def __init__(self, inbox: bytearray, limit_bytes: int, encoding: str = "identity") -> None:
        self.taken = 0  # bytes, prefixes included
        self._inbox = inbox
        self._limit_bytes = limit_bytes
        self._encoding = encoding

    def take(self) -> bytes | None:
        """None until a whole one is there. One that is too long is refused by its prefix alone."""
        inbox = self._inbox
        if len(inbox) < _PREFIX_BYTES:
            return None
        compressed, length = _unpack_prefix(inbox)
        if length > self._limit_bytes:
            raise self._too_long()
        end = _PREFIX_BYTES + length
        if len(inbox) < end:
            return None
        message = bytes(inbox[_PREFIX_BYTES:end])
        del inbox[:end]
        self.taken += end
        return self._decompressed(message, compressed) if compressed else message

    def take_if_alone(self) -> bytes | None:
        """The one plain message that the inbox holds. None if it holds anything else."""
        inbox = self._inbox
        length = len(inbox) - _PREFIX_BYTES
        if not (0 <= length <= self._limit_bytes and _unpack_prefix(inbox) == (False, length)):
            return None
        message = bytes(inbox)[_PREFIX_BYTES:]
        inbox.clear()
        self.taken += _PREFIX_BYTES + length
        return message

    def _decompressed(self, message: bytes, flag: int) -> bytes:
        if flag != 1 or self._encoding == "identity":
            raise StatusError(StatusCode.INTERNAL, f"a message's compressed flag is {flag}: send 0, or 1 and gzip")
        if self._encoding not in ENCODINGS:
            raise StatusError(StatusCode.UNIMPLEMENTED, f"{self._encoding!r} is unknown: use gzip or deflate")
        decompressor = zlib.decompressobj(ENCODINGS[self._encoding])
        try:
            plain = decompressor.decompress(message, self._limit_bytes + 1)
        except zlib.error as error:
            raise StatusError(StatusCode.INTERNAL, f"a message is not {self._encoding}: {error}") from None
        if len(plain) > self._limit_bytes:
            raise self._too_long()
        if not decompressor.eof or decompressor.unused_data:
            raise StatusError(StatusCode.INTERNAL, f"a message is not one whole piece of {self._encoding}")
        return plain

    def _too_long(self) -> StatusError:
        return StatusError(StatusCode.RESOURCE_EXHAUSTED, f"a message is larger than max {self._limit_bytes} bytes")


def parse_timeout_s(header: str) -> float:
    if not (match := re.fullmatch(r"([0-9]{1,8})([HMSmun])", header)):
        raise StatusError(StatusCode.INTERNAL, f"grpc-timeout is {header!r}: send digits and a unit, like 100m")
    return int(match[1]) * _SECONDS[match[2]]


def trailers(status: StatusCode, details: str = "") -> dict[str, str]:
    fields = {"grpc-status": str(status.value[0])}
    if details:
        fields["grpc-message"] = quote(details[:_LONGEST_DETAILS], _UNESCAPED, errors="replace")
    return fields


def details_of(fields: dict[str, str]) -> str:
    return unquote(fields.get("grpc-message", ""))
