"""Watches what a traced call reads and writes, so that compiling changes only its speed."""
