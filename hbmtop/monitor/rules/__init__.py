"""The rules. Each is a pure function, named as its finding's code, from recent frames to a claim or None."""
