"""The time of one engine step, as a sum of named terms."""

from functools import lru_cache
from typing import NamedTuple

from hbmtop.predictor.constants import FITTED, Constants
from hbmtop.predictor.engines import generation
from hbmtop.predictor.memory import plan_memory
from hbmtop.predictor.precisions import PRECISIONS
from hbmtop.predictor.rates import allreduce_costs, device_rates
from hbmtop.predictor.setup import Setup

# With this power, latency and wire time join into vLLM's measured all-reduce from 16 KiB to 64 MiB.
ALLREDUCE_POWER = 0.7
UNPACK_POWER = 4  # reading and unpacking are pipelined, so the slower one nearly decides
# An estimate: some 16 operations a layer, each at the 25 µs that an all-reduce takes without CUDA graphs.
_EAGER_LAYER_S = 400e-6


class StepTime(NamedTuple):
    """The first seven add up to `total_s`."""

    weights_s: float
    kv_s: float
    arithmetic_s: float  # of the decoding tokens, as far as the weight reads do not hide it
    prefill_s: float  # likewise of the prompt tokens, with their attention
    allreduce_s: float
    offload_s: float
    overhead_s: float
    total_s: float
    roof_s: float
    bytes_read: float  # from HBM
    flops: float
    bound: str  # what sets the roof: memory, compute or offload


def joined(first: float, second: float, power: float) -> float:
    """Two times that partly overlap: their sum at power 1, and the longer as the power grows."""
    both: float = (first**power + second**power) ** (1 / power)
    return both


class StepModel:
    """The costs of one setup, worked out once, so that a step is a few multiplications.

    Sizes and rates are those of the TP group. Under PP a step is one micro-batch's pass through all the stages.
    `bandwidth_bytes_s` and `peak_flops` are the roof's, and infinite where the datasheet has no figure.
    """

    def __init__(self, setup: Setup, constants: Constants = FITTED) -> None:
        device = setup.accelerator
        self.setup, self.constants = setup, constants
        self.plan = plan_memory(setup, constants)
        self.rates = device_rates(setup, constants)
        self.has_expected = bool(device.bandwidth_gb_s and device.dense_tflops_fp16) and device.family != "unmeasured"
        self.bandwidth_bytes_s = self.rates.rated_bytes_s * setup.tp
        self.peak_flops = self.rates.rated_flops * setup.tp
        self.reached_bytes_s = self.rates.bytes_s * setup.tp
        self.allreduce_latency_s, self.wire_s_per_byte = allreduce_costs(setup, constants)
        self._count_weights()
        self._count_attention()
        self._count_arithmetic()
        self._count_overhead()

    def _count_weights(self) -> None:
        setup, model, precision = self.setup, self.setup.model, PRECISIONS[self.setup.precision]
        self.dense_bytes = (model.attention_params(setup.tp) + model.mlp_params) * precision.weight_bytes
        self.expert_bytes = model.expert_params * precision.weight_bytes
        self.head_bytes = model.head_params * precision.plain_bytes
        self.expert_share = model.experts_per_token / (model.experts or 1)
        offloaded = self.plan.offloaded_bytes_per_gpu * setup.devices
        self.offloaded_share = min(1.0, offloaded / (self.dense_bytes + self.expert_bytes))
        self.matrix_s_per_byte = 1 / self.reached_bytes_s
        if self.rates.weight_only:
            weights_per_s = self.constants["unpack_tera_weights_per_s"] * 1e12 * setup.tp * self.rates.sm_speed
            unpack_s = 1 / (weights_per_s * precision.weight_bytes)
            self.matrix_s_per_byte = joined(self.matrix_s_per_byte, unpack_s, UNPACK_POWER)
        elif setup.precision == "fp4":
            self.matrix_s_per_byte /= self.constants["fp4_read_share"]

    def _count_attention(self) -> None:
        setup, model = self.setup, self.setup.model
        self.kv_s_per_token = self.plan.kv_bytes_per_token / self.reached_bytes_s
        if setup.kv_value_bytes < 2 and setup.engine == "vllm" and setup.accelerator.family != "blackwell":
            self.kv_s_per_token /= self.constants["narrow_kv_read_share"]
        # For one query and one key. Latent attention decodes against the compressed cache, with wider products.
        self.prefill_pair_flops = 2 * model.layers * model.heads * (model.head_dim + model.value_dim)
        latent_flops = 2 * model.layers * model.heads * (2 * model.latent_dim + model.rope_dim)
        self.decode_pair_flops = latent_flops or self.prefill_pair_flops
        self.attention_flops_s = self.rates.plain_flops * setup.tp * self.constants["attention_share"]

    def _count_arithmetic(self) -> None:
        setup, model, rates = self.setup, self.setup.model, self.rates
        active = model.attention_params(setup.tp) + model.mlp_params + model.expert_params * self.expert_share
        self.token_flops, self.head_flops = 2 * active, 2 * model.head_params
        self.token_s = self.token_flops / (rates.matmul_flops * setup.tp)
        self.head_s = self.head_flops / (rates.plain_flops * setup.tp)
        self.hidden_bytes = model.hidden * PRECISIONS[setup.precision].plain_bytes
        moved = self.constants["activation_passes"] * model.layers * self.hidden_bytes
        self.activation_s = moved / rates.rated_bytes_s
        self.overlap_power = self.constants["overlap_power"]

    def _count_overhead(self) -> None:
        setup, constants = self.setup, self.constants
        engine = generation(setup.engine, setup.engine_version)
        factor = constants["instinct_layer_factor"] if setup.accelerator.family == "instinct" else 1
        self.layer_s = constants[f"{engine}_layer_us"] * 1e-6 * factor / self.rates.sm_speed
        self.kernels_s = setup.model.plain_layers * self.layer_s
        self.host_s = constants["step_ms"] * 1e-3
        self.sequence_s = constants[f"{engine}_sequence_us"] * 1e-6
        self.context_s = constants["v0_context_ns"] * 1e-9 if engine == "v0" else 0.0
        self.launch_s = _EAGER_LAYER_S * setup.model.plain_layers * setup.eager

    def matrix_bytes(self, tokens: float) -> float:
        """Read in one step: the dense matrices, and the experts that any token picks if each picks by itself."""
        if not self.expert_bytes:
            return self.dense_bytes
        picked: float = 1 - (1 - self.expert_share) ** max(1.0, tokens)
        return self.dense_bytes + self.expert_bytes * picked

    def step(
        self,
        decodes: float,
        context: float,
        prefill_tokens: float = 0,
        prefill_context: float = 0,
        draft_tokens: float = 0,
    ) -> StepTime:
        """`decodes` requests at a mean `context`, each with `draft_tokens` to check, and a chunk of prompts.

        `prefill_context` is the mean number of earlier tokens that a prompt token attends to: half a whole prompt.
        """
        model, tp = self.setup.model, self.setup.tp
        layers = model.layers
        checked = decodes * (1 + draft_tokens)
        tokens = checked + prefill_tokens

        matrices = self.matrix_bytes(tokens)
        fetched = matrices * self.offloaded_share
        reads = (matrices - fetched) * self.matrix_s_per_byte + self.head_bytes / self.reached_bytes_s
        offload = fetched / (self.rates.host_bytes_s * tp)

        cached = decodes * model.attended(context)
        attention_flops = cached * (1 + draft_tokens) * self.decode_pair_flops
        kv = max(cached * self.kv_s_per_token, attention_flops / self.attention_flops_s)

        products = checked * (self.token_s + self.head_s)
        with_decodes = max(reads, joined(reads, products, self.overlap_power))
        arithmetic = with_decodes - reads + checked * self.activation_s
        prefill = 0.0
        if prefill_tokens:
            prompt_flops = prefill_tokens * model.attended(prefill_context) * self.prefill_pair_flops
            attention_flops += prompt_flops
            with_all = joined(reads, products + prefill_tokens * self.token_s, self.overlap_power)
            prefill = max(0.0, with_all - with_decodes)
            prefill += prefill_tokens * self.activation_s + prompt_flops / self.attention_flops_s

        allreduce = 0.0
        if tp > 1:
            wire = tokens * self.hidden_bytes * self.wire_s_per_byte
            allreduce = 2 * layers * joined(self.allreduce_latency_s, wire, ALLREDUCE_POWER)

        weights, kernels = reads, self.kernels_s
        if draft_tokens and decodes:  # a drafter of one layer and the output head, as in EAGLE
            drafter = self.dense_bytes / layers * self.matrix_s_per_byte + self.head_bytes / self.reached_bytes_s
            weights += draft_tokens * drafter
            kernels += draft_tokens * self.layer_s
        device = weights + kv + arithmetic + prefill + allreduce + offload
        host = self.host_s + decodes * (self.sequence_s + context * self.context_s)
        overhead = max(kernels, self.launch_s - device) + host

        bytes_read = matrices - fetched + self.head_bytes + cached * self.plan.kv_bytes_per_token
        flops = tokens * self.token_flops + checked * self.head_flops + attention_flops
        roof, bound = bytes_read / self.bandwidth_bytes_s, "memory"
        if flops / self.peak_flops > roof:
            roof, bound = flops / self.peak_flops, "compute"
        if fetched and fetched / (self.rates.rated_host_bytes_s * tp) > roof:
            roof, bound = fetched / (self.rates.rated_host_bytes_s * tp), "offload"
        total = device + overhead
        return StepTime(
            weights, kv, arithmetic, prefill, allreduce, offload, overhead, total, roof, bytes_read, flops, bound
        )


@lru_cache(maxsize=1024)
def step_model(setup: Setup) -> StepModel:
    return StepModel(setup)
