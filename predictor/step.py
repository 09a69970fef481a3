"""The time of one engine step, as a sum of named terms."""

from functools import lru_cache
from typing import NamedTuple

from hbmtop.predictor.memory import memory_plan
from hbmtop.predictor.precisions import PRECISIONS
from hbmtop.predictor.setup import Setup


class StepTime(NamedTuple):
    weights_s: float
    kv_s: float
    arithmetic_s: float
    prefill_s: float
    allreduce_s: float
    offload_s: float
    overhead_s: float
    total_s: float
    roof_s: float
    bytes_read: float
    flops: float
    bound: str


class StepModel:
    def __init__(self, setup: Setup) -> None:
        device, model, plan = setup.accelerator, setup.model, memory_plan(setup)
        precision = PRECISIONS[setup.precision]
        self.setup = setup
        self.has_expected = bool(device.bandwidth_gb_s and device.dense_tflops_fp16) and device.family != "unmeasured"
        clock = setup.mem_clock_mhz / device.mem_clock_mhz if setup.mem_clock_mhz and device.mem_clock_mhz else 1
        self.bandwidth_bytes_s = (
            (device.bandwidth_gb_s or device.achieved_bandwidth_gb_s or 1e3) * 1e9 * clock * setup.tp
        )
        peak = (precision.arithmetic == "fp8" and device.dense_tflops_fp8) or device.dense_tflops_fp16
        self.peak_flops = (peak or device.achieved_tflops_fp16 or device.achieved_tflops_fp32 or 100) * 1e12 * setup.tp
        self._sm = min(1.0, (setup.sm_clock_mhz or 1e9) / (device.sm_clock_max_mhz or 1))
        self._params = model.params - model.expert_params * (1 - model.experts_per_token / (model.experts or 1))
        self._weights = self._params * precision.weight_bytes
        self._kv = plan.kv_bytes_per_token
        self._offload_s = plan.offloaded_bytes_per_gpu / 50e9
        self._layers, self._tp = model.layers, setup.tp

    def step(
        self,
        decodes: float,
        context: float,
        prefill_tokens: float = 0,
        prefill_context: float = 0,
        draft_tokens: float = 0,
    ) -> StepTime:
        tokens = decodes * (1 + draft_tokens)
        weights = self._weights / self.bandwidth_bytes_s / 0.85
        kv_bytes = self._kv * decodes * context
        token_s = 2 * self._params / self.peak_flops / 0.63 / self._sm
        arithmetic = max(0.0, tokens * token_s - weights)
        prefill = max(0.0, (tokens + prefill_tokens) * token_s - weights) - arithmetic
        allreduce = 2 * self._layers * (5e-6 + (tokens + prefill_tokens) * 6e-8) if self._tp > 1 else 0.0
        overhead = 1e-3 + 4e-5 * self._layers + 2e-5 * decodes
        kv = kv_bytes / self.bandwidth_bytes_s / 0.85
        terms = (weights, kv, arithmetic, prefill, allreduce, self._offload_s, overhead)
        read, flops = self._weights + kv_bytes, 2 * self._params * (tokens + prefill_tokens)
        memory_s, compute_s = read / self.bandwidth_bytes_s, flops / self.peak_flops
        bound = "memory" if memory_s > compute_s else "compute"
        return StepTime(*terms, sum(terms), max(memory_s, compute_s), read, flops, bound)


@lru_cache(maxsize=1024)
def step_model(setup: Setup) -> StepModel:
    return StepModel(setup)
