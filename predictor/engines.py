"""Engines: which generation a version belongs to, and vLLM's defaults by version."""

import re
from functools import lru_cache

NEWEST = (10**6, 0)  # stands for an unknown version

_SPELLINGS = {"": "vllm", "tensorrt-llm": "trtllm", "tensorrt_llm": "trtllm", "trt-llm": "trtllm"}


def engine_name(text: str) -> str:
    name = text.strip().lower()
    return _SPELLINGS.get(name, name)


@lru_cache(maxsize=256)
def version_number(version: str | None) -> tuple[int, int]:
    """(major, minor). Builds from source call themselves 0.0 or 0.1.devN, which says nothing."""
    match = re.match(r"\s*v?(\d{1,4})[.,](\d{1,4})", version or "")
    number = (int(match[1]), int(match[2])) if match else NEWEST
    return NEWEST if number < (0, 2) else number


def default_utilization(engine: str, version: str | None) -> float:
    """vLLM's default --gpu-memory-utilization (config/cache.py)."""
    number = version_number(version)
    if engine != "vllm" or number < (0, 20):
        return 0.90
    return 0.92 if number < (0, 34) else 1.0
