"""The sampling loop, measured against expected, findings and the recording format."""
