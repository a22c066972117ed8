"""Episodes of several turns: the user's tools and environments, and how a chat template speaks of them."""
