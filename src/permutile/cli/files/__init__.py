"""Rearranging `.npy` files of any size in bounded memory."""
