"""Read a model's `config.json` from a path, the local Hugging Face cache or the hub."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hbmtop.base.errors import HbmtopError
from hbmtop.base.files import read_json

_HUB_ID = re.compile(r"(\w[\w.\-]{0,95}/)?\w[\w.\-]{0,95}", re.ASCII)
_HUB_TIMEOUT_S = 5.0
# Older GPTQ and AWQ checkpoints, and ModelOpt's, keep their quantization beside the config, where vLLM finds it.
_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_INSTEAD = "Or give --model a config.json, or its folder."


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text))


def read_config(path: Path) -> dict[str, Any]:
    """The values of a `config.json`, given it or its folder."""
    file = path / "config.json" if os.path.isdir(path) else path  # noqa: PTH112 (Path.is_dir raises without permission)
    config = read_json(file)
    if file.name == "config.json" and not config.get("quantization_config"):
        for name in _QUANTIZATION_FILES:
            if (beside := file.with_name(name)).is_file():
                values = read_json(beside)
                config["quantization_config"] = values.get("quantization", values)
    return config


def inside(root: Path, path: str) -> Path:
    """Where a process whose root folder is `root` finds `path`."""
    return Path(path) if root == Path("/") else root / path.lstrip("/")


def cache_folder(root: Path, env: Mapping[str, str]) -> Path:
    home = env.get("HOME") or (os.path.expanduser("~") if root == Path("/") else "/root")  # noqa: PTH111 (never raises)
    hf_home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{hf_home}/hub"
    return inside(root, home + folder[1:] if folder.startswith("~/") else folder)


def cached_snapshot(hub_id: str, root: Path = Path("/"), env: Mapping[str, str] | None = None) -> Path | None:
    """The cached folder of a hub model, if it holds a config. It need not hold the weights."""
    if not is_hub_id(hub_id):
        return None
    # Read directly: importing huggingface_hub takes longer than a whole prediction.
    repository = cache_folder(root, os.environ if env is None else env) / f"models--{hub_id.replace('/', '--')}"
    try:
        configs = list(repository.glob("snapshots/*/config.json"))
        main = repository / "refs" / "main"
        revision = main.read_text(errors="replace").strip() if main.is_file() else None
        present = [config for config in configs if config.is_file()]
        chosen = max(present, key=lambda one: (one.parent.name == revision, one.stat().st_mtime), default=None)
    except OSError:
        return None
    return chosen.parent if chosen else None


def download_config(hub_id: str) -> dict[str, Any]:
    """Fetch `config.json`, and nothing else, into the Hugging Face cache."""
    import logging

    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, utils

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        # Asked first because it does not retry: offline, the download alone would back off for half a minute.
        get_hf_file_metadata(hf_hub_url(hub_id, "config.json"), timeout=_HUB_TIMEOUT_S)
        with utils.disable_progress_bars():  # type: ignore[attr-defined,unused-ignore]
            path = hf_hub_download(hub_id, "config.json", etag_timeout=_HUB_TIMEOUT_S)
    except errors.GatedRepoError:
        raise HbmtopError(
            f"{hub_id} is gated.", f"Accept its licence at https://huggingface.co/{hub_id} and set HF_TOKEN. {_INSTEAD}"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise HbmtopError(
            f"The hub has no model {hub_id}, or it is private.", f"Check the id, or set HF_TOKEN. {_INSTEAD}"
        ) from None
    except errors.EntryNotFoundError:
        raise HbmtopError(
            f"{hub_id} has no config.json.", f"Name the model that it was made from. {_INSTEAD}"
        ) from None
    except Exception as error:  # the hub's client raises the errors of whichever HTTP library its version uses
        cause = str(error).strip().partition("\n")[0][:160] or type(error).__name__
        raise HbmtopError(
            f"Cannot download the config of {hub_id}: {cause}", f"Check the network. {_INSTEAD}"
        ) from None
    return read_config(Path(path))
