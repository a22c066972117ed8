"""Who runs when: weight versions and the step budget."""
