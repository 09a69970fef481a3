"""The smallest changes that make a setup fit."""

import math
from dataclasses import replace

from hbmtop.base.units import GIB
from hbmtop.predictor.memory import memory_plan
from hbmtop.predictor.precisions import PRECISIONS
from hbmtop.predictor.setup import Setup, tp_divides


def _fits(setup: Setup) -> bool:
    return memory_plan(setup).fits


def valid_tps(setup: Setup, most: int) -> list[int]:
    return [tp for tp in range(1, min(most, setup.model.heads, 1024) + 1) if tp_divides(setup.model, tp)]


def smallest_tp(setup: Setup, most: int) -> int | None:
    """The smallest TP up to `most` at which the server starts."""
    return next((tp for tp in valid_tps(setup, most) if _fits(replace(setup, tp=tp, kv_capacity_tokens=None))), None)


def changes_that_fit(setup: Setup, most_gpus: int) -> list[str]:
    """Single changes that each let the server start, as sentences with the flags, mildest first."""
    changes = []
    plan = memory_plan(setup)
    if plan.kv_capacity_tokens >= 256:
        changes.append(f"--max-model-len {plan.kv_capacity_tokens // 256 * 256} fits.")
    if tp := smallest_tp(setup, most_gpus // setup.pp):
        changes.append(f"--tp {tp} fits.")
    for name in ("fp8", "int4"):
        smaller = PRECISIONS[name].weight_bytes < PRECISIONS[setup.precision].weight_bytes
        if smaller and _fits(replace(setup, precision=name)):
            changes.append(f"--precision {name} fits.")
    for offload in range(1, math.ceil(plan.weights_bytes / setup.devices / GIB)):
        if _fits(replace(setup, cpu_offload_gb=offload)):
            changes.append(f"--cpu-offload-gb {offload} fits, but is slow.")
            break
    return changes
