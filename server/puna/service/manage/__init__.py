"""The jobs that change the store: create, pull, push and delete."""
