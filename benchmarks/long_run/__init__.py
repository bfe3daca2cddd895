"""A long, steady, mixed load with retention on, to see that nothing keeps growing."""
