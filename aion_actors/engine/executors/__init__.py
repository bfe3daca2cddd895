"""Executors with a name: Ray, and any `concurrent.futures.Executor`."""
