"""Episodes of several turns: the user's tools, environments and agents, and how a chat template speaks of them."""
