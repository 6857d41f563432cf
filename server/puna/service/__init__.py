"""Each job from start to end, in no particular wire format."""

from dataclasses import dataclass
from typing import Self

from puna.config import Settings
from puna.pool import Pool
from puna.service.catalog import Catalog, Model
from puna.service.creation import Creator
from puna.service.embedding import Embedder
from puna.service.generation import Generator
from puna.service.measuring.measurer import Measurer
from puna.service.nodes import Nodes, open_pool
from puna.service.pulling import Puller
from puna.service.templating import Templating
from puna.store.folders import Folders
from puna.store.models import Store


@dataclass(frozen=True, slots=True)
class Service:
    settings: Settings
    store: Store
    catalog: Catalog
    templating: Templating
    pool: Pool[Model]
    nodes: Nodes
    generator: Generator
    creator: Creator
    puller: Puller
    measurer: Measurer
    embedder: Embedder

    @classmethod
    def start(cls, settings: Settings) -> Self:
        """Needs a running event loop."""
        pool, nodes = open_pool(settings)
        store = Store(settings.models, Folders(settings.model_dirs))
        templating = Templating(settings.hang_timeout)
        catalog = Catalog(store, settings)
        catalog.start()
        generator = Generator(settings, catalog, templating, pool)
        puller = Puller(store, settings)
        creator = Creator(store, templating, settings, puller.pull)
        measurer = Measurer(settings, catalog, pool)
        embedder = Embedder(settings, catalog, pool)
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
            measurer,
            embedder,
        )

    async def close(self, saving_seconds: float) -> None:
        await self.pool.close(saving_seconds)
        await self.templating.close()
        await self.catalog.close()
