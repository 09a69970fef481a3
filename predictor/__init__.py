"""Pure arithmetic: models, accelerators, memory and step times. No clock, no network."""
