"""The rows of a recording: how they are written, found and read. `recorder` and `recording` are the way in."""
