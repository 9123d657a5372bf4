"""Pure selection: from a dependency graph and scores to a pruning plan."""
