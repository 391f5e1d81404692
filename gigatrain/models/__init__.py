"""The networks. They are ordinary `nn.Module`s that know nothing of tiles."""
