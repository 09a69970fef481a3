import json
from pathlib import Path

import psutil

TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
}
ROUGH_CPU = {"schema": 1, "key": "cpu", "memory_gb": 16, "achieved_bandwidth_gb_s": 20, "achieved_tflops_fp32": 0.1}


def write_json(path, values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(values))
    return path


def marked_processes(mark):
    """Those that descend from a command that was started with HBMTOP_TEST_MARK in its environment."""
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        marked = (process.info["environ"] or {}).get("HBMTOP_TEST_MARK") == str(mark)
        if marked and process.info["status"] != psutil.STATUS_ZOMBIE:
            found.append(process.pid)
    return found
