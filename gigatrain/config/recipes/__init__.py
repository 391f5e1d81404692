"""What an expert would choose for a kind of task and data. `resolve` applies it.

A recipe returns values by their dotted keys. Each holds only where the config lacks that key.
"""
