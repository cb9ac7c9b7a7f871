"""Early stopping on the ranks of a torch.distributed process group."""
