"""The engine's verbs in terms of JSON, which the command and the web app share."""
