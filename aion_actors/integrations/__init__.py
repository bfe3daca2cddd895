"""Agent frameworks in workflows. Each module needs the extra of its name."""
