"""Restart policies and the supervisor process."""
