"""Read the world: NVML, a vLLM server, the host and its processes. No judgement."""
