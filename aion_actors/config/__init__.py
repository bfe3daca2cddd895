"""Reading aion.toml."""
