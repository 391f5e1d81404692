"""The pages, charts and text that sum up a run, an evaluation or a plan."""
