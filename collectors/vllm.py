"""Read a vLLM server: /metrics each time, and /v1/models and /version once for each start."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hbmtop.base import limits
from hbmtop.base.errors import HbmtopError
from hbmtop.base.files import parse_json
from hbmtop.collectors.http import HttpError
from hbmtop.collectors.vllm_metrics import COUNTERS, EngineReading, Metrics, parse_metrics

_ASK_AGAIN_S = 30.0
_LONGEST_NAME = 500
_OTHER_SERVERS = {b"\nsglang": "SGLang", b"\ntgi_": "TGI", b"\nllamacpp": "llama.cpp"}


@dataclass(frozen=True, slots=True)
class ServerReading:
    at_s: float  # when the counters were read, as nearly as can be told
    error: HbmtopError | None = None  # an HttpError if the scrape failed; else the reply held no engine
    engines: tuple[EngineReading, ...] = ()
    restarts: int = 0  # seen so far; counters from two sides of one cannot be compared
    started_s: float | None = None  # Unix time
    served_name: str | None = None
    model_root: str | None = None  # the repository or folder that was loaded
    max_model_len: int | None = None
    version: str | None = None
    models: int = 1  # base models behind this address
    models_error: HbmtopError | None = None


class VllmCollector:
    def __init__(self, get: Callable[[str], bytes], clock: Callable[[], float] = time.monotonic) -> None:
        self._get, self._clock = get, clock
        self._about = ServerReading(0.0)
        self._ask_at_s = float("-inf")
        self._highest: dict[tuple[str, str], float] = {}
        self._started_s: float | None = None

    def read(self) -> ServerReading:
        sent_s = self._clock()
        try:
            body = self._get("/metrics")
        except HttpError as error:
            if error.refused:
                self._ask_at_s = float("-inf")
            return replace(self._about, at_s=self._clock(), error=error.with_traceback(None))
        at_s = (sent_s + self._clock()) / 2
        metrics = parse_metrics(body)
        if not metrics.engines and (error_page := _not_metrics(body)):
            return replace(self._about, at_s=at_s, error=error_page)
        if self._restarted(metrics):
            self._about, self._ask_at_s = ServerReading(0.0, restarts=self._about.restarts + 1), at_s
        if at_s >= self._ask_at_s:
            self._ask_about(metrics)
        no_stats = None if metrics.engines else _NO_STATS
        return replace(self._about, at_s=at_s, engines=metrics.engines, error=no_stats, started_s=metrics.started_s)

    def _restarted(self, metrics: Metrics) -> bool:
        """Compares with the last value of each counter that was seen, so that a gap cannot hide a fall."""
        counters = {
            (engine.engine, name): value
            for engine in metrics.engines
            for name in COUNTERS
            if (value := getattr(engine, name)) is not None
        }
        restarted = any(value < self._highest.get(key, 0) for key, value in counters.items())
        restarted |= None not in (self._started_s, metrics.started_s) and self._started_s != metrics.started_s
        self._started_s = metrics.started_s or self._started_s
        if restarted or len(self._highest) > 100_000:
            self._highest.clear()
        self._highest.update(counters)
        return restarted

    def _ask_about(self, metrics: Metrics) -> None:
        version, _ = self._json("/version")
        listing, error = self._json("/v1/models")
        entries = listing.get("data")
        entries = entries if isinstance(entries, list) else []
        bases = [entry for entry in entries if isinstance(entry, dict) and not entry.get("parent")]  # not adapters
        base = bases[0] if bases else {}
        length = base.get("max_model_len")
        self._about = ServerReading(
            0.0,
            restarts=self._about.restarts,
            served_name=_text(base.get("id")) or _text(next(iter(metrics.model_names), None)),
            model_root=_text(base.get("root")),
            max_model_len=length if type(length) is int and 0 < length <= limits.TOKENS else None,
            version=_text(version.get("version")),
            models=len({str(entry.get("root")) for entry in bases}) or 1,
            models_error=error,
        )
        self._ask_at_s = float("inf") if base and version else self._clock() + _ASK_AGAIN_S

    def _json(self, path: str) -> tuple[dict[str, Any], HbmtopError | None]:
        try:
            value = parse_json(self._get(path))
        except HttpError as error:
            return {}, error.with_traceback(None)
        except ValueError:
            value = None
        return (value, None) if isinstance(value, dict) else ({}, HbmtopError(f"{path} is not what vLLM answers."))


_NO_STATS = HbmtopError(
    "The server answers, but its /metrics holds none of vLLM's engine metrics.",
    "Start vLLM without --disable-log-stats, and check that --url is vLLM's port.",
)


def _not_metrics(body: bytes) -> HbmtopError | None:
    if body[:1000].lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"<", b"{", b"["):
        return HttpError(
            "/metrics answers with a web page or JSON, not with metrics.",
            "A proxy or a login page is in the way: point --url at vLLM itself.",
            200,
        )
    other = next((name for prefix, name in _OTHER_SERVERS.items() if prefix in b"\n" + body), None)
    return HbmtopError(f"This server is {other}.", "hbmtop reads only vLLM's metrics.") if other else None


def _text(value: object) -> str | None:
    return value[:_LONGEST_NAME] if isinstance(value, str) and value else None
