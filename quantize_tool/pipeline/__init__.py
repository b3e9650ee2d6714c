"""The jobs behind the commands: from files on disk to files on disk."""
