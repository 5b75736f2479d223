"""The `qrotary-bench` command. Nothing heavy is imported until a command runs."""
