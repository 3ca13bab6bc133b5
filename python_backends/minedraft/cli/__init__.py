"""The `minedraft` command. A subcommand is a module with `add_arguments` and `run`; its docstring is its help."""
