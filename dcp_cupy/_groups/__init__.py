"""Who talks to whom. Importing this package starts neither MPI nor CUDA."""
