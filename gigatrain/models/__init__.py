"""Ordinary `nn.Module`s that know nothing of tiles."""
