"""The vocabulary that every other layer shares: ids, events, errors, values and limits."""
