"""Calibrated quantization."""
