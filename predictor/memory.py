"""What fits: weights, the engine's reserve, and the KV pool that is left."""

import math
from dataclasses import dataclass
from functools import lru_cache

from hbmtop.base.units import GIB, gib
from hbmtop.predictor.engines import default_utilization
from hbmtop.predictor.precisions import PRECISIONS
from hbmtop.predictor.setup import Setup


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """For the whole server, unless named per GPU."""

    fits: bool
    weights_bytes: int
    weights_bytes_per_gpu: int  # resident in HBM, on the fullest GPU
    kv_bytes_per_token: int
    kv_capacity_tokens: int
    reason: str | None  # why it does not fit
    offloaded_bytes_per_gpu: int = 0
    reserve_bytes_per_gpu: int = 0


@lru_cache(maxsize=1024)
def memory_plan(setup: Setup) -> MemoryPlan:
    model, precision = setup.model, PRECISIONS[setup.precision]
    matrices = (model.attention_params(setup.tp) + model.mlp_params + model.expert_params) * precision.weight_bytes
    weights = matrices + model.head_params * precision.plain_bytes * (1 if model.tied_embeddings else 2)
    offloaded = min(setup.cpu_offload_gb * GIB, matrices / setup.devices)
    resident = weights / setup.devices - offloaded
    per_token = math.ceil(model.layers * model.kv_values_per_layer(setup.tp) * setup.kv_value_bytes)
    utilization = setup.gpu_memory_utilization or default_utilization(setup.engine, setup.engine_version)
    budget = setup.accelerator.usable_bytes * utilization
    reserve = min(3.0 * GIB, 0.1 * budget)
    tokens = max(0, int((budget - resident - reserve) * setup.devices / per_token))
    longest = setup.max_model_len or model.max_len or 1
    reason = None
    if setup.kv_capacity_tokens is not None:
        tokens = setup.kv_capacity_tokens
    elif not tokens:
        reason = f"The weights take {gib(resident)} GiB a GPU, and the engine may use {gib(budget)} GiB."
    elif tokens < model.attended(longest):
        reason = f"The KV pool holds {tokens:,} tokens, less than one request of {longest:,}."
    return MemoryPlan(not reason, int(weights), int(resident), per_token, tokens, reason, int(offloaded), int(reserve))
