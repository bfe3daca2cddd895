"""Plain functions that resolve each of a workflow's steps against its history."""
