"""Which models are loaded, and where: the queue's limit, keep_alive, eviction and memory."""

from puna.pool.leasing import Pool
from puna.pool.residents import Lease, LoadedModel, LoadRequest

__all__ = ["Booking", "Lease", "Pool", "Resident"]
