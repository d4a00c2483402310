"""Measures `nibblas quantize` beside llmcompressor, and beside copying its input."""
