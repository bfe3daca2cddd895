"""The aion command."""
