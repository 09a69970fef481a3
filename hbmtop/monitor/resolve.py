"""Turn the text of --model and --accelerator into what the predictor takes."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hbmtop.base.errors import HbmtopError, UsageError
from hbmtop.base.files import read_json
from hbmtop.collectors.model_config import cached_snapshot, download_config, inside, is_hub_id, read_config
from hbmtop.predictor.accelerators import ACCELERATORS, Accelerator, accelerator_from_values, find_accelerator
from hbmtop.predictor.models import Model, config_of, find_model, is_own_checkpoint, model_from_config, model_names
from hbmtop.predictor.names import nearest


def _is_path(text: str) -> bool:
    return text.startswith(("/", ".", "~")) or text.endswith((".json", ".gz", "/")) or text.count("/") > 1


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a long name, or without permission)


def _expanded(text: str) -> str:
    return os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def resolve_model(
    text: str,
    *,
    download: bool,
    root: Path = Path("/"),
    env: Mapping[str, str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    """A path, else a preset, else the local cache, else the hub. The cache comes before a preset's namesake.

    `root` and `env` are those of the process that named the model, and `overrides` is its --hf-overrides.
    """
    model = _find(text.strip(), download, root, env)
    if not overrides:
        return model
    changed = model_from_config(_merged(config_of(model), overrides), model.name)
    return replace(changed, hub_id=model.hub_id, checkpoints=model.checkpoints, gated=model.gated)


def _merged(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**config, **overrides}
    if isinstance(config.get("text_config"), Mapping) and isinstance(overrides.get("text_config"), Mapping):
        merged["text_config"] = {**config["text_config"], **overrides["text_config"]}
    return merged


def _find(text: str, download: bool, root: Path, env: Mapping[str, str] | None) -> Model:
    path = inside(root, _expanded(text))
    if text and (_is_path(text) or _exists(path)):
        return model_from_config(read_config(path), text)
    preset = find_model(text)
    if preset and ("/" not in text or is_own_checkpoint(text)):
        return preset
    # Anyone may publish other weights under a preset's name, so their config counts where it is at hand.
    snapshot = cached_snapshot(text, root, env)
    if preset and not snapshot:
        return preset
    presets = f"The nearest presets are {nearest(text, model_names())}."
    if snapshot:
        config = read_config(snapshot)
    elif download and "/" in text and is_hub_id(text):
        try:
            config = download_config(text)
        except HbmtopError as error:
            raise HbmtopError(error.message, f"{error.hint} {presets}") from None
    else:
        raise UsageError(
            f"The model {text[:200]!r} is not a preset, a path or in the Hugging Face cache.",
            f"{presets} --model also takes a config.json, its folder, or a hub id (owner/name).",
        )
    model = replace(model_from_config(config, text), hub_id=text)
    if preset and (model.params, model.precision) == (preset.params, preset.precision):
        return replace(model, name=preset.name, checkpoints=preset.checkpoints, gated=preset.gated)
    return model


def resolve_accelerator(text: str) -> Accelerator:
    """A preset, or an accelerator file."""
    text = text.strip()
    path = Path(_expanded(text))
    if not _is_path(text) and (preset := find_accelerator(text)):
        return preset
    if text and (_is_path(text) or _exists(path)):
        return accelerator_from_values(read_json(path), text)
    raise UsageError(
        f"The accelerator {text[:200]!r} is not a preset or a file.",
        f"The nearest presets are {nearest(text, ACCELERATORS)}. hbmtop calibrate writes a file for any other.",
    )
