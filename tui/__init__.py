"""The terminal screens. Each is a function of frames to lines of text; only `shell` and `canvas` know Textual."""
