"""The routes beside the three chat APIs."""
