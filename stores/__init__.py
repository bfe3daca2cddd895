"""The store contract and its back ends."""
