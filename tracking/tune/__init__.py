"""The sweep that finds launch settings for a card: `nox -s tune`."""
