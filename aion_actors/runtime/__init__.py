"""Light processes with pids and mailboxes, and the scheduler that runs them."""
