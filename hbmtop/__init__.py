"""top for LLM serving that knows what the number should be."""

__version__ = "0.1.0"
