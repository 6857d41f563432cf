"""The process that holds one model. Nothing here runs in the front."""
