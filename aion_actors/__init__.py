"""Durable workflows on a BEAM-style actor runtime."""
