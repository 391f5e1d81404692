"""`export`: a run as files that need no gigatrain."""
