project = "aion-actors"
html_theme = "alabaster"
highlight_language = "python"
exclude_patterns = ["_build"]
