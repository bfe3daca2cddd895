"""The deterministic core: it turns requests, results and the time into a `Batch` of data."""
