"""Sharing out a store's shards among the engines that run on it."""
