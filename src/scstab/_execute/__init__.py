"""Turn runs into partitions: the engines, the runner and the controls."""
