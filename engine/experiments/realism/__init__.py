"""The realism commands: `engine realism` and `engine align`."""
