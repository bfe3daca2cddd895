"""What runs inside a measuring process: a module for each library and kind of work."""
