"""The front's care of saved prompts: to list, warm, pin and expire them."""
