"""What several tests share, and the programs that they start in other processes."""
