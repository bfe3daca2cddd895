"""aion demo: a job that is killed halfway and loses nothing."""
