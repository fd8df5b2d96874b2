"""Built-in problems: a truth, an environment and the queries that are put by default."""
