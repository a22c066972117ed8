"""vLLM servers as the sampler. They are reached over HTTP, so nothing here imports vLLM."""
