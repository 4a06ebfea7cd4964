"""From English to queries."""
