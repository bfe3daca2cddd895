"""The commands that start, steer and inspect runs."""
