"""Work out a live server's setup. What cannot be known is named with the flag that supplies it, never guessed."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hbmtop.base.errors import HbmtopError
from hbmtop.base.files import parse_json
from hbmtop.collectors.model_config import inside, is_hub_id
from hbmtop.collectors.processes import LocalServer
from hbmtop.collectors.vllm import About, ServerReading
from hbmtop.collectors.vllm_flags import read_flags, speed_flags, whole_number
from hbmtop.monitor.resolve import resolve_model
from hbmtop.monitor.target import Target
from hbmtop.predictor.accelerators import Accelerator, match_nvml_name
from hbmtop.predictor.models import Model, find_model
from hbmtop.predictor.precisions import find_precision
from hbmtop.predictor.setup import Setup

_FLOATS = ("fp32", "fp16", "bf16")
_SNAPSHOT = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/")
_GIVE_MODEL = "Pass --model (a preset or a config.json) and --precision."
_GIVE_GPUS = "Pass --gpus 0,1,2,3, or --accelerator and --tp for a server on another host."


@dataclass(frozen=True, slots=True)
class Inspection:
    """What a server's own command line and files say."""

    flags: Mapping[str, str] | None = None  # None where its process cannot be read
    model: Model | None = None
    problem: HbmtopError = field(default_factory=lambda: HbmtopError("The model is not known yet.", _GIVE_MODEL))


def inspect(local: LocalServer | None, about: About) -> Inspection:
    """Reads files, which may hang."""
    flags = None
    try:
        flags = speed_flags(read_flags(local)) if local else None
        name = (flags or {}).get("model") or about.model_root
        if not name:
            why = about.error or HbmtopError("The server does not name its model.")
            return Inspection(flags, None, HbmtopError(why.message, f"{why.hint} {_GIVE_MODEL}".strip()))
        return Inspection(flags, _model(name, local, _overrides(flags or {})))
    except HbmtopError as error:
        return Inspection(flags, None, HbmtopError(error.message, _GIVE_MODEL))
    except (OSError, ValueError) as error:
        return Inspection(flags, None, HbmtopError(f"The model's files cannot be read: {error}.", _GIVE_MODEL))


def _overrides(flags: Mapping[str, str]) -> dict[str, Any]:
    try:
        return dict(parse_json(flags.get("hf-overrides", "{}")))
    except (TypeError, ValueError):
        raise HbmtopError("The server's --hf-overrides cannot be read.") from None


def _model(name: str, local: LocalServer | None, overrides: Mapping[str, Any]) -> Model:
    """A path is looked up only among the server's own files: the same path on this host may hold anything."""
    if local:
        path = name if name.startswith("/") else local.cwd and f"{local.cwd}/{name}"
        if path and os.path.exists(inside(local.root, path)):  # noqa: PTH110 (Path.exists raises without permission)
            try:
                return resolve_model(path, download=False, root=local.root, overrides=overrides)
            except HbmtopError:
                if not _SNAPSHOT.search(name):
                    raise
    if snapshot := _SNAPSHOT.search(name):
        name = f"{snapshot[1]}/{snapshot[2]}"
    if "/" not in name or not is_hub_id(name):
        raise HbmtopError(f"The model's config.json, in {name}, cannot be read from here.")
    if local:
        try:
            return resolve_model(name, download=False, root=local.root, env=local.env, overrides=overrides)
        except HbmtopError:
            pass  # a hub id is the same model in our own cache
    return resolve_model(name, download=False, overrides=overrides)


@dataclass(frozen=True, slots=True)
class Hardware:
    """The server's GPUs."""

    names: frozenset[str] = frozenset()
    mig: bool = False
    memory_clock_share: float | None = None  # of the highest, where it is set lower


@dataclass(frozen=True, slots=True)
class Derived:
    setup: Setup | None = None
    precision: str | None = None
    tp: int | None = None
    unknown: tuple[HbmtopError, ...] = ()


def live_settings(reading: ServerReading, about: About) -> dict[str, Any]:
    """The fields of a Setup that the server's replies give."""
    settings: dict[str, Any] = {"engine_version": about.version, "max_model_len": about.max_model_len}
    if reading.engines:
        engine = reading.engines[0]
        settings |= {"kv_capacity_tokens": engine.kv_capacity_tokens, "kv_dtype": engine.cache_dtype}
        if engine.drafts and engine.draft_tokens and engine.accepted_tokens is not None:
            settings["draft_len"] = math.ceil(engine.draft_tokens / engine.drafts)
            settings["acceptance"] = min(1.0, round(engine.accepted_tokens / engine.draft_tokens * 20) / 20)
    return {name: value for name, value in settings.items() if value is not None}


def derive(target: Target, seen: Inspection, hardware: Hardware, engines: int, live: Mapping[str, Any]) -> Derived:
    unknown: list[HbmtopError] = []
    model = target.model or seen.model
    if model is None:
        unknown.append(seen.problem)
    precision = target.precision or _precision(target.model, seen)
    if model and not precision:
        unknown.append(HbmtopError("The precision of the server's weights cannot be read.", "Pass --precision."))
    accelerator = target.accelerator or _accelerator(hardware, unknown)
    tp = target.tp or _tp(target, seen.flags, engines)
    if accelerator and not tp:
        unknown.append(HbmtopError("The server's tensor-parallel size is unknown.", "Pass --tp."))
    if not (model and precision and accelerator and tp):
        return Derived(None, precision, tp, tuple(unknown))
    settings: dict[str, Any] = flag_settings(seen.flags or {}) | {"tp": tp}
    if hardware.memory_clock_share and accelerator.mem_clock_mhz:
        settings["mem_clock_mhz"] = round(accelerator.mem_clock_mhz * hardware.memory_clock_share)
    given = {name: value for name, value in target.settings.items() if value is not None}
    try:
        return Derived(Setup(model, accelerator, precision, **settings | given | dict(live)), precision, tp)
    except HbmtopError as error:
        return Derived(None, precision, tp, (error,))


def _precision(given: Model | None, seen: Inspection) -> str | None:
    # A preset gives a shape, but does not say how the server's copy of it is stored.
    trusted = given if given and given != find_model(given.name) else seen.model
    stored, flags = trusted.precision if trusted else None, seen.flags or {}
    if stored and stored not in _FLOATS:
        return stored
    if flags.get("quantization", "None") != "None":
        return find_precision(flags["quantization"])
    if stored and flags.get("dtype", "auto") != "auto":
        return find_precision(flags["dtype"])
    return "bf16" if stored == "fp32" else stored  # vLLM serves a 32-bit checkpoint in 16 bits unless told otherwise


def _accelerator(hardware: Hardware, unknown: list[HbmtopError]) -> Accelerator | None:
    names = sorted(hardware.names)
    if not names:
        unknown.append(HbmtopError("The server's GPUs are unknown.", _GIVE_GPUS))
    elif hardware.mig:
        unknown.append(HbmtopError("The server runs on a MIG slice.", "Pass --accelerator with a file for the slice."))
    elif len(names) > 1:
        message = f"The server's GPUs are of several kinds: {', '.join(names)}."
        unknown.append(HbmtopError(message, "Pass --accelerator with the slowest."))
    elif preset := match_nvml_name(names[0]):
        return preset
    else:
        unknown.append(HbmtopError(f"There is no preset for {names[0]}.", "Pass --accelerator a file from calibrate."))
    return None


def _tp(target: Target, flags: Mapping[str, str] | None, engines: int) -> int | None:
    if flags is not None:
        return whole_number(flags.get("tensor-parallel-size", "1"))
    gpus: Sequence[int] = target.gpus or ()
    return len(gpus) // engines if gpus and len(gpus) % engines == 0 else None


def flag_settings(flags: Mapping[str, str]) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "pp": whole_number(flags.get("pipeline-parallel-size")),
        "kv_dtype": flags.get("kv-cache-dtype"),
        "eager": flags.get("enforce-eager") == "true",
    }
    for name in ("max-model-len", "max-num-seqs", "max-num-batched-tokens"):
        settings[name.replace("-", "_")] = whole_number(flags.get(name))
    for name in ("cpu-offload-gb", "gpu-memory-utilization"):
        if re.fullmatch(r"\d*\.?\d+", flags.get(name, "")):
            settings[name.replace("-", "_")] = float(flags[name])
    return {name: value for name, value in settings.items() if value is not None}
