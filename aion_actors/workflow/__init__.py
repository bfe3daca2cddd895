"""What authors touch: workflow and activity definitions, and the context."""
