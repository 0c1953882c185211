"""From a log's records and vectors to a verdict."""
