"""Number formats: how many bytes a weight takes, and which units multiply it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hbmtop.base.errors import UsageError
from hbmtop.predictor.names import squash


@dataclass(frozen=True, slots=True)
class Precision:
    name: str
    weight_bytes: float  # of a matrix weight, scales and zero points included
    plain_bytes: float  # of embeddings, the output head and activations, which are not quantized
    cache_bytes: float  # of one KV value stored in this format
    arithmetic: str  # the units that multiply it, where the accelerator has them


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("fp32", 4, 4, 4, "fp32"),
        Precision("fp16", 2, 2, 2, "fp16"),
        Precision("bf16", 2, 2, 2, "fp16"),
        Precision("fp8", 1, 2, 1, "fp8"),
        Precision("int8", 1, 2, 1, "int8"),
        Precision("int4", 0.52, 2, 0.5, "fp16"),  # weight-only; a scale and a zero point for each 128 weights
        Precision("fp4", 0.5625, 2, 0.5625, "fp4"),  # NVFP4: an 8-bit scale for each 16 weights
    )
}

# Matched against the whole of a squashed name, in this order.
_SPELLINGS = {
    "fp32": r"fp32|f32|(torch)?float(32)?",
    "fp16": r"fp16|f16|(torch)?(float16|half)",
    "bf16": r"bf16|(torch)?bfloat16",
    "fp8": r"(fbgemm|ptpc|modelopt)?fp8(e4m3|e5m2|inc|dsmla|dynamic|per[a-z]+)?|(torch)?float8(e4m3fn|e5m2)?",
    "int8": r"(gptq|experts)?int8(pertokenhead)?|w8a8|w8a16|8bit",
    "int4": r"(awq|gptq)?int4(pertokenhead)?|(auto)?(awq|gptq)(marlin)?|marlin|w4a16|4bit|nf4|moewna16",
    "fp4": r"(modelopt|petit)?(nv|mx)?fp4",
}


def find_precision(text: str) -> str | None:
    squashed = squash(text)
    return next((name for name, pattern in _SPELLINGS.items() if re.fullmatch(pattern, squashed)), None)


def precision_name(text: str) -> str:
    """hbmtop's name for a dtype or a quantization method."""
    name = text if text in PRECISIONS else find_precision(text)
    if name is None:
        raise UsageError(f"{text[:60]!r} is not a precision that hbmtop knows.", f"Use one of {', '.join(PRECISIONS)}.")
    return name


def quantized_precision(quantization: Mapping[str, Any]) -> str | None:
    """The precision of the weights that a `quantization_config` describes, or None if it is not one of ours."""
    groups = quantization.get("config_groups")
    if isinstance(groups, Mapping) and groups:
        schemes = [group.get("weights") for group in groups.values() if isinstance(group, Mapping)]
        found = {_by_bits(one.get("type"), one.get("num_bits")) for one in schemes if isinstance(one, Mapping)}
        return found.pop() if len(found) == 1 else None
    for key, name in (("load_in_4bit", "int4"), ("load_in_8bit", "int8")):
        if quantization.get(key):
            return name
    if bits := quantization.get("bits") or quantization.get("w_bit"):
        return _by_bits("int", bits)
    method = str(quantization.get("quant_algo") or quantization.get("quant_method"))
    return None if method == "modelopt" else find_precision(method)


def _by_bits(kind: object, bits: object) -> str | None:
    name = f"{'fp' if kind == 'float' else 'int'}{bits}"
    return name if name in PRECISIONS else None


def quantization_config(precision: str) -> dict[str, Any] | None:
    """A `quantization_config` that stands for a precision; None for those that are only a dtype."""
    configs: dict[str, dict[str, Any]] = {
        "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
        "int8": {"quant_method": "gptq", "bits": 8, "group_size": 128, "desc_act": False, "sym": True},
        "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
        "fp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    }
    return configs.get(precision)
