"""The `vllm serve` line for a stage, and the `docker run` line that does the same."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hbmtop.base.text import redact
from hbmtop.collectors.model_config import cache_folder
from hbmtop.workloads.extras import Extras
from hbmtop.workloads.launcher import HOST
from hbmtop.workloads.plan import Stage
from hbmtop.workloads.weights import DTYPES, Weights

DOCKER_PORT = 8000
_IMAGE = "vllm/vllm-openai:latest"


@dataclass(frozen=True, slots=True)
class Command:
    program: str
    weights: Weights
    flags: tuple[str, ...]
    gpus: tuple[int, ...]
    secrets: Mapping[str, str] = field(repr=False)  # passed in the environment, since anyone can read a command line

    def argv(self, port: int) -> list[str]:
        return [self.program, "serve", self.weights.name, "--host", HOST, "--port", str(port), *self.flags]

    @property
    def _gpu_variables(self) -> dict[str, str]:
        """CUDA numbers GPUs as NVML does only in bus order."""
        chosen = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, self.gpus))}
        return chosen if self.gpus else {}

    @property
    def env(self) -> dict[str, str]:
        return {**self._gpu_variables, **self.secrets}

    def shell_line(self, port: int) -> str:
        variables = [f"{name}={value}" for name, value in self._gpu_variables.items()]
        return " ".join([*variables, self._quoted(self.argv(port))])

    def docker_line(self, port: int) -> str:
        gpus = f'"device={",".join(map(str, self.gpus))}"' if self.gpus else "all"
        name = self.weights.name
        cache = f"{cache_folder(Path('/'), os.environ)}:/root/.cache/huggingface/hub"
        words = ["docker", "run", "--rm", "--gpus", gpus, "--ipc=host", "-p", f"{HOST}:{port}:{DOCKER_PORT}"]
        words += ["-v", f"{name}:{name}:ro"] if self.weights.is_folder else ["-v", cache, "-e", "HF_TOKEN"]
        if "VLLM_API_KEY" in {**os.environ, **self.secrets}:
            words += ["-e", "VLLM_API_KEY"]
        return self._quoted([*words, _IMAGE, name, *self.flags])

    def _quoted(self, words: list[str]) -> str:
        return shlex.join(redact(word) for word in words)


def command_for(stage: Stage, weights: Weights, extras: Extras, program: str) -> Command:
    setup = stage.setup
    assert setup
    chosen = {
        "tensor-parallel-size": setup.tp,
        "max-model-len": setup.max_model_len,
        "max-num-seqs": setup.max_num_seqs,
        "max-num-batched-tokens": setup.max_num_batched_tokens,
        "kv-cache-dtype": None
        if setup.kv_dtype == setup.precision != "fp8"
        else DTYPES.get(str(setup.kv_dtype), setup.kv_dtype),
        "cpu-offload-gb": f"{setup.cpu_offload_gb:g}" if setup.cpu_offload_gb else None,
    }
    ours = [
        word
        for name, value in chosen.items()
        if value and name not in extras.flags
        for word in (f"--{name}", str(value))
    ]
    return Command(program, weights, (*weights.flags, *ours, *extras.argv), stage.gpus, extras.secrets)
