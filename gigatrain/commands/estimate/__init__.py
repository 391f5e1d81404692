"""The `estimate-memory` command."""
