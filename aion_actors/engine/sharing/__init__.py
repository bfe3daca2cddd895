"""More than one process on a store: the owner's inbox and feed, and the other end of each."""
