"""Recipes: the defaults that suit a kind of task and data. `resolve` applies them.

A recipe returns values by their dotted keys. Each holds only where the config lacks that key.
"""
