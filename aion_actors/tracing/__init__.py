"""OpenTelemetry spans for runs and attempts. Only `tracing=True` imports the modules in here."""
