"""`Engine` and `Client`, which put a store, a host and the verbs together."""
