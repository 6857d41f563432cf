"""The front's side of the prompt cache: listing, warming, pinning and expiring saved prompts."""
