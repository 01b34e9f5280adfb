"""The subcommands. Each has two functions, `add_NAME_arguments` and `run_NAME`."""
