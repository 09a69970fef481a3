"""What the rules may know beyond the frame. Not recorded: replay never judges again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hbmtop.base.errors import HbmtopError
from hbmtop.monitor.frame import Finding

if TYPE_CHECKING:
    from hbmtop.collectors.vllm_metrics import EngineReading
    from hbmtop.monitor.speed import Window
    from hbmtop.predictor.setup import Setup


@dataclass(frozen=True, slots=True)
class ServerFacts:
    setup: "Setup | None" = None  # of one engine, with the pool, memory clock and speculation that were read live
    unknown: tuple[HbmtopError, ...] = ()  # why there is no expected value, each with the flag that supplies it
    error: HbmtopError | None = None  # why the last scrape failed, or held no metrics of one vLLM
    pids: frozenset[int] = frozenset()  # empty where the server's processes cannot be seen
    stopped_pids: frozenset[int] = frozenset()  # those that a signal has stopped; a debugger's stop does not count
    flags: Mapping[str, str] = field(default_factory=dict)  # by long name without dashes; a switch is "true"
    slow_below: float | None = None  # the speed under which it is slow; tighter with a baseline
    withheld: str | None = None  # why there is no speed now
    work_s: float = 0.0  # predicted time of all judged work so far; differences give the speed of any window
    busy_s: float = 0.0  # the time that this work took
    quiet_s: tuple[float, ...] = ()  # for each engine, how long requests have run with counters and KV use flat
    engines: "tuple[tuple[EngineReading, Window], ...]" = ()  # under data parallelism: each one's reading and work
    output_len_tokens: float | None = None  # mean of recent requests
    restarted: bool = False  # the counters fell in this tick


@dataclass(frozen=True, slots=True)
class Facts:
    servers: Mapping[str, ServerFacts] = field(default_factory=dict)  # by URL
    notices: tuple[Finding, ...] = ()  # from outside the rules: no driver, a full disk
