"""Speed measurements, through the public API with default settings."""
