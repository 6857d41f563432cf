"""`puna pull` and `puna push`."""

from puna.cli.client import ApiClient
from puna.cli.progress import Steps
from puna.store.names import DEFAULT_HOST, DEFAULT_TAG, ModelName


def pull_model(client: ApiClient, model: str, *, insecure: bool) -> None:
    with Steps() as steps:
        steps.follow(client.stream("/api/pull", model=model, insecure=insecure))


def push_model(client: ApiClient, model: str, *, insecure: bool) -> None:
    name = ModelName.parse(model)
    with Steps() as steps:
        steps.follow(client.stream("/api/push", model=model, insecure=insecure))
    place = str(name)
    if name.host.lower() == DEFAULT_HOST:
        place = f"https://ollama.com/{place.removesuffix(f':{DEFAULT_TAG}')}"
    print(f"\nYou can find your model at:\n\n\t{place}")
