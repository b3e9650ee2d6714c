"""Reading files written by `torch.save` without running what is in them."""
