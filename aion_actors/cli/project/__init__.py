"""The commands that work on a whole project or store."""
