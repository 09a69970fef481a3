"""Start vLLM, send it load, run experiments and calibrate a device."""
