"""Sweep files, the resumable runner, statistics and the report."""
