"""This replica's latency histogram, as Prometheus last scraped it."""

import http.client
import urllib.parse
import urllib.request
from dataclasses import dataclass

import msgspec
import numpy as np

from ticktrim.bundle.manifest import Calls
from ticktrim.errors import InputError, TicktrimError

QUERY_TIMEOUT_S = 2.0
_LONGEST_ANSWER_BYTES = 2**20


class NoDataError(TicktrimError):
    """Prometheus cannot say how this replica is doing."""


@dataclass(frozen=True)
class _Series:
    metric: dict[str, str]
    value: tuple[float, str]


@dataclass(frozen=True)
class _Vector:
    result: list[_Series]


@dataclass(frozen=True)
class _Answer:
    data: _Vector


class Prometheus:
    """Asks for the buckets, not for a quantile over a range.

    A range would hold one spike, or the model before a swap, for its whole length. It would also have to be fitted to
    the scrape interval.
    """

    def __init__(self, url: str, replica: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.username or parts.query:
            raise InputError("--prometheus takes a URL like http://127.0.0.1:9090, with no password or query")
        self._url = f"{url.rstrip('/')}/api/v1/query"
        self._replica = replica
        self._direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # whatever http_proxy says

    def buckets(self, calls: Calls = "stream") -> tuple[np.ndarray, np.ndarray]:
        """The edges and the count in each bucket, as last scraped."""
        # By `process`, since Thanos and its like commonly strip a label named `replica`.
        query = (
            f'max by (le) (ticktrim_tick_latency_seconds_bucket{{calls="{calls}"}}'
            f' and ignoring (le, calls, replica, process) ticktrim_replica_info{{process="{self._replica}"}})'
        )
        url = f"{self._url}?{urllib.parse.urlencode({'query': query})}"
        try:
            with self._direct.open(url, timeout=QUERY_TIMEOUT_S) as response:
                series = msgspec.json.decode(response.read(_LONGEST_ANSWER_BYTES), type=_Answer).data.result
            points = sorted((float(each.metric["le"]), float(each.value[1])) for each in series)
        except (OSError, http.client.HTTPException, msgspec.DecodeError, KeyError, ValueError) as error:
            raise NoDataError(f"Prometheus did not answer the query: {error}") from None
        if not points:
            raise NoDataError("Prometheus has no samples of this replica: is it scraping --metrics?")
        edges_s, cumulative = np.array(points).T
        return edges_s[:-1], np.diff(cumulative, prepend=0)
