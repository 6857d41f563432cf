"""/v1/responses, without the state that OpenAI keeps between requests."""
