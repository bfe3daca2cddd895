"""One run's history: its stream, what replay has revealed, and what a commit writes."""
