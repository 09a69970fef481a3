"""Limits on input, each well above real use. Past one, hbmtop refuses and names it."""

MIB = 1 << 20

REPLY_BYTES = 16 * MIB  # a real /metrics is 100 kB an engine
JSON_FILE_BYTES = 16 * MIB
JSON_NESTING = 64
CSV_LINE_CHARS = 1 * MIB
CASES_ROWS = 1_000_000
RECORDING_BYTES = 64 << 30  # after unpacking; a day of 8 GPUs at 1 Hz is under 1 GiB
BATCH = 65_536
TOKENS = 100_000_000  # any one length
DEVICES = 65_536  # TP x PP
SWEEP_POINTS = 10_000
SHORTEST_INTERVAL_S = 0.05
LONGEST_INTERVAL_S = 3600.0
