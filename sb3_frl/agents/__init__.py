"""What an agent does with a broadcast, and where it runs: in this process, in workers or on Ray."""
