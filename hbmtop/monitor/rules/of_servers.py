"""The rules that judge a server, in their order."""

from hbmtop.monitor.codes import SILENCING
from hbmtop.monitor.rules import capacity, host, liveness, neighbours, notes, pace

SILENCE_RULES = tuple(getattr(liveness, code) for code in SILENCING)
# A rule sees the warnings of those before it, so causes come before symptoms.
SERVER_RULES = (
    liveness.no_metrics,
    neighbours.shared_gpu,
    host.nvlink_unused,
    host.offload,
    host.eager_mode,
    host.cpu_throttled,
    host.cpu_bound,
    capacity.kv_full,
    capacity.kv_filling,
    pace.above_roof,
    pace.slow,
    pace.slower_than_twin,
    pace.below_range,
    capacity.queue,
    *notes.RULES,
)
