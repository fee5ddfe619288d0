"""Voting over several policies, and certificates for the vote."""
