"""Each job from start to end, in no particular wire format."""

from dataclasses import dataclass
from typing import Self

from puna.catalog.catalog import Catalog
from puna.config import Settings
from puna.pool.pool import Pool
from puna.service.evaluate.evaluator import Evaluator
from puna.service.inference.embed import Embedder
from puna.service.inference.generate import Generator
from puna.service.inference.load_request import LoadPlanner
from puna.service.inference.templating import Templating
from puna.service.manage.context_lengths import ContextLengths
from puna.service.manage.create import Creator
from puna.service.manage.listing import Lister
from puna.service.manage.transfers import Puller
from puna.service.nodes import Nodes, open_pool
from puna.service.prompt_cache.migrate_v1 import OldPins
from puna.service.prompt_cache.pinning import PinRestorer
from puna.service.prompt_cache.records import Pins
from puna.service.prompt_cache.retention import Retention
from puna.store.model_dirs import ModelDirs
from puna.store.store import Store
from puna.util.scratch import sweep_scratch


@dataclass(frozen=True, slots=True)
class Service:
    """Everything that the routes call, made once when the server starts."""

    settings: Settings
    store: Store
    catalog: Catalog
    templating: Templating
    pool: Pool
    nodes: Nodes
    generator: Generator
    creator: Creator
    puller: Puller
    lister: Lister
    context_lengths: ContextLengths
    evaluator: Evaluator
    embedder: Embedder
    retention: Retention

    @classmethod
    async def start(cls, settings: Settings) -> Self:
        pool, nodes = open_pool(settings)
        store = Store(settings.models, ModelDirs(settings.model_dirs))
        templating = Templating(settings.hang_timeout)
        catalog = Catalog(store, settings)
        catalog.start()
        pins = Pins(settings.home, nodes)
        restorer = PinRestorer(settings, catalog, templating, pool, pins)
        planner = LoadPlanner(settings)
        generator = Generator(planner, catalog, templating, pool, restorer)
        old_pins = OldPins(settings, store, catalog, templating, pool, nodes, pins)
        retention = Retention(settings, store, catalog, pool, nodes, restorer, pins, old_pins)
        await retention.open()
        sweep_scratch(settings.models)  # A server that was killed may have left a conversion.
        puller = Puller(store, settings)
        creator = Creator(store, templating, settings, puller)
        evaluator = Evaluator(settings, catalog, pool)
        embedder = Embedder(planner, catalog, pool)
        return cls(
            settings,
            store,
            catalog,
            templating,
            pool,
            nodes,
            generator,
            creator,
            puller,
            Lister(catalog, templating),
            ContextLengths(planner, catalog, pool),
            evaluator,
            embedder,
            retention,
        )

    async def close(self, saving_seconds: float) -> None:
        await self.context_lengths.close()
        await self.retention.close()
        await self.pool.close(saving_seconds)
        await self.templating.close()
        await self.catalog.close()
