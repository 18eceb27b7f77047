"""Rewriting source: a pure transformer, and the loader that applies it at import."""
