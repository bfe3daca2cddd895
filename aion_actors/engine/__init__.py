"""The engine: it hosts workflows as processes and records them in a store."""
