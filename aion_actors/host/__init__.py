"""What acts for the core: threads, alarms, commits, ownership of shards and other processes."""
