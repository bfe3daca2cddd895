"""Export, import, migration and salvage. Few programs use them, so they are imported late."""
