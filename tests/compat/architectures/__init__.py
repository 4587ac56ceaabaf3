"""Compares attnkern with eager attention on a tiny model of every architecture in transformers."""
