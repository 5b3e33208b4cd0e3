"""The subcommands of `aiodefer` that use a store. Each takes its parsed arguments by name."""
