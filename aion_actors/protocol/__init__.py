"""The data that the client, the host, the core and the workers hand to one another."""
