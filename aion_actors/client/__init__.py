"""The verbs and handles that callers use, blocking and async, from one implementation."""
