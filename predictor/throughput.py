"""Tokens a second under a load."""

from dataclasses import dataclass

from hbmtop.predictor.memory import memory_plan
from hbmtop.predictor.ranges import expected_range
from hbmtop.predictor.setup import Load, Setup, scheduler_limits
from hbmtop.predictor.step import step_model


@dataclass(frozen=True, slots=True)
class Prediction:
    fits: bool
    weights_bytes: int
    kv_bytes_per_token: int
    kv_capacity_tokens: int
    max_requests: int
    expected_tokens_per_s: float | None = None
    expected_low_tokens_per_s: float | None = None
    expected_high_tokens_per_s: float | None = None
    roof_tokens_per_s: float | None = None
    tpot_ms: float | None = None
    ttft_ms: float | None = None
    bound: str | None = None
    extrapolated: bool = False
    warnings: tuple[str, ...] = ()


def predict(setup: Setup, load: Load) -> Prediction:
    plan, steps = memory_plan(setup), step_model(setup)
    most = int(plan.kv_capacity_tokens // (load.input_len + load.output_len))
    sizes = (plan.fits, plan.weights_bytes, plan.kv_bytes_per_token, plan.kv_capacity_tokens, most)
    if not plan.fits:
        return Prediction(*sizes)
    batch = min(load.batch, max(1, most), scheduler_limits(setup)[0])
    context = load.input_len + load.output_len / 2
    decode = steps.step(batch, context)
    mixed = steps.step(batch, context, load.input_len, load.input_len / 2)
    step_s = decode.total_s + (mixed.total_s - decode.total_s) * batch / load.output_len
    rate, roof, spread = batch / step_s, batch / decode.roof_s, expected_range(setup, batch, context)
    if not steps.has_expected:
        return Prediction(*sizes, roof_tokens_per_s=roof, bound=decode.bound)
    speeds = (rate, rate * spread.low, min(roof, rate * spread.high), roof, step_s * 1e3, mixed.total_s * 1e3)
    return Prediction(*sizes, *speeds, decode.bound, spread.extrapolated, setup.model.warnings)
