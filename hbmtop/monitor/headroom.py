"""KV headroom, from the pool that the server reports: in tokens, in requests, and in seconds until full."""

from collections.abc import Sequence
from typing import Any

from hbmtop.collectors.vllm_metrics import EngineReading
from hbmtop.monitor.speed import EngineMeter, kv_tokens

_LEAST_TREND_S = 4.0
_FURTHEST_S = 600.0


def kv_values(engines: Sequence[EngineReading], meters: Sequence[EngineMeter]) -> dict[str, Any]:
    """The frame's KV fields, for all engines together."""
    usages = [engine.kv_usage for engine in engines if engine.kv_usage is not None]
    pools = [engine.kv_capacity_tokens for engine in engines if engine.kv_capacity_tokens]
    values: dict[str, Any] = {}
    if len(pools) == len(engines):
        values["kv_capacity_tokens"] = sum(pools)
    if len(usages) == len(engines):
        values["kv_used_pct"] = round(100 * max(usages), 1)
    if len(values) < 2:
        return values
    used = round(sum(map(kv_tokens, engines)))
    running = sum(engine.running or 0 for engine in engines)
    size = used / running if running and used else max(_final_length(meter) or 0.0 for meter in meters)
    room = sum(int((pool - kv_tokens(e)) / size) for pool, e in zip(pools, engines, strict=True)) if size else None
    return values | {"kv_used_tokens": used, "kv_headroom_tokens": sum(pools) - used, "kv_headroom_requests": room}


def _final_length(meter: EngineMeter) -> float | None:
    return meter.prompt_len + meter.output_len if meter.prompt_len and meter.output_len else None


def seconds_until_full(
    recent: Sequence[tuple[float, EngineReading]], meter: EngineMeter, max_model_len: int | None
) -> float | None:
    """Only while use rises steadily, and the requests in hand could fill the pool or their number grows."""
    points = [(at_s, one.kv_usage, one.running or 0) for at_s, one in recent if one.kv_usage is not None]
    if len(points) < 3 or points[-1][0] - points[0][0] < _LEAST_TREND_S:
        return None
    (start_s, start, running_then), (middle_s, middle, running_between) = points[0], points[len(points) // 2]
    now_s, usage, running = points[-1]
    if not start < middle < usage or not start_s < middle_s < now_s:
        return None
    engine = recent[-1][1]
    length = _final_length(meter)
    if length is None or length * running < kv_tokens(engine):  # these requests are longer than recent ones were
        length = max_model_len
    could_fill = not length or (running + (engine.waiting or 0)) * length > (engine.kv_capacity_tokens or 0)
    left_s = (1 - usage) / min((middle - start) / (middle_s - start_s), (usage - middle) / (now_s - middle_s))
    growing = running_then < running_between < running
    return round(left_s, 1) if (could_fill or growing) and left_s <= _FURTHEST_S else None
