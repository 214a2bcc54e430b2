"""An operator's settings. The store keeps them; a broadcast makes workers read them at once."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from reach_mq.agents.agent import check_weight
from reach_mq.directory.roster import DEFAULT_WEIGHT, by_version
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.control import Changed
from reach_mq.protocol.errors import ConfigError, Unavailable, did_you_mean
from reach_mq.protocol.messages import Model
from reach_mq.protocol.names import CALLBACK, check_capability, check_pool_part
from reach_mq.topology import Binding

PATIENCE = 3  # seconds for the workers to show that they have read a change


class Share(Model):
    """A live pool's part of a capability's undirected tasks. None while no weight is set."""

    capability: str
    pool: str
    weight: float | None
    share: float | None


class Standing(Model):
    """A share, with the weight that an operator has `saved`. A pool that is not live has no capability."""

    capability: str | None = None
    pool: str
    weight: float | None
    share: float | None = None
    saved: float | None


async def set_weight(fabric: FabricConnection, pool: str, weight: float | None) -> list[Share]:
    """None clears it. Gives the shares of each capability that the pool offers; none if it is not live."""
    name, at, version = pool.partition("@")
    if not at:
        raise ConfigError(
            f"A pool is `name@version`, as `reach agents` shows it, and `{pool:.100}` has no version."
        )
    check_pool_part("name", name)
    check_pool_part("version", version)
    await (await fabric.store()).put("weights", pool, check_weight(weight))
    directory = fabric.directory
    await directory.warmed_unless_cut_off()
    is_announced = await _announce(fabric)

    def applied() -> bool:
        return all(
            heard.heartbeat.weight == weight
            for heard in directory.heard.values()
            if heard.heartbeat.agent == pool
        )

    # A cleared weight may fall back to the agent's own, and never equal None.
    if is_announced:
        await directory.until(applied, 1 if weight is None else PATIENCE)
    return [share for share in shares(fabric) if pool in directory.providers[share.capability].pools]


async def _announce(fabric: FabricConnection) -> bool:
    """Workers also read the store by themselves, so a change that is saved stands even if this fails."""
    with suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(PATIENCE):
            await fabric.directory.announce(Changed())
            return True
    return False


def require_broker(fabric: FabricConnection) -> None:
    if not fabric.transport.connected:
        raise Unavailable("The broker is out of reach, so nothing was changed. Try again when it is back.")


def weight_in_words(pool: str, weight: float | None) -> str:
    return f"The weight of `{pool}` is {'cleared' if weight is None else f'{weight:g}'}."


def pause_in_words(name: str, paused: bool) -> str:
    """Of a capability or a schedule."""
    return f"`{name}` is {'paused' if paused else 'resumed'}."


def shares(fabric: FabricConnection) -> list[Share]:
    found = []
    for capability, providers in sorted(fabric.directory.providers.items()):
        weighted = any(pool.weight is not None for pool in providers.pools.values())
        total = sum(pool.share for pool in providers.pools.values())
        for name in sorted(providers.pools, key=by_version):
            pool = providers.pools[name]
            weight = DEFAULT_WEIGHT if weighted and pool.weight is None else pool.weight
            share = round(pool.share / (total or 1), 4) if weighted else None
            found.append(Share(capability=capability, pool=name, weight=weight, share=share))
    return found


async def standings(fabric: FabricConnection) -> list[Standing]:
    """Every share, and then the saved weights that wait for their pool."""
    saved: dict[str, float] = await (await fabric.store()).entries("weights")
    await fabric.directory.warmed()
    live = [Standing(**share.model_dump(), saved=saved.get(share.pool)) for share in shares(fabric)]
    absent = sorted(saved.keys() - {each.pool for each in live}, key=by_version)
    return [*live, *(Standing(pool=pool, weight=saved[pool], saved=saved[pool]) for pool in absent)]


def live_pools_hint(fabric: FabricConnection, pool: str) -> str:
    """A hint that names the live pools that the user may have meant. It begins with a space."""
    live = sorted({share.pool for share in shares(fabric)}, key=by_version)
    name = pool.partition("@")[0]
    # Every live version is listed. Suggesting the nearest could lead the user to reweight the one in production.
    if versions := [f"`{each}`" for each in live if each.startswith(f"{name}@")]:
        return f" Live pools of `{name}`: {', '.join(versions)}."
    return did_you_mean(pool, live) or " `reach agents` lists the live pools."


async def set_alias(fabric: FabricConnection, name: str, capability: str) -> None:
    check_capability(name)
    if capability == CALLBACK or (capability := await _known(fabric, capability)) == CALLBACK:
        raise ConfigError(
            f"`{CALLBACK}` cannot have an alias: only workers send it. Use `callback_url`.", code="forbidden"
        )
    require_broker(fabric)
    store = await fabric.store()
    holder = await store.put_new("names", name, capability)
    if holder != capability or name == capability:
        was = "a capability" if holder == name else f"an alias of `{holder}`"
        raise ConfigError(f"`{name}` is already {was}. Choose another name.", code="name_taken")
    topology = fabric.topology
    with suppress(Unavailable):  # it is saved, so its workers will bind it
        await fabric.transport.declare(
            [*topology.capability(capability), topology.name_binding(name, capability)]
        )
    await _announce(fabric)


async def clear_name(fabric: FabricConnection, name: str) -> None:
    """Free an alias, or the name of a capability that is retired."""
    capability = await _known(fabric, name)
    require_broker(fabric)
    await fabric.directory.warmed()
    await (_retire(fabric, name) if name == capability else _clear_alias(fabric, name, capability))


async def _retire(fabric: FabricConnection, name: str) -> None:
    store, topology, transport = await fabric.store(), fabric.topology, fabric.transport
    lanes = [lane for lane in await store.entries("lanes") if lane.startswith(f"{name}@")]
    queues = [topology.shared_queue(name), *(topology.lane_queue(*lane.split("@", 1)) for lane in lanes)]
    queues.append(topology.due_queue(name))
    names = [each for each, target in (await store.entries("names")).items() if target == name]
    in_use = ConfigError(
        f"`{name}` still has workers or queued tasks. Let them drain, stop them, and try again."
    )

    async def is_in_use(queue: str) -> bool:
        depth = await transport.depth(queue)
        return bool(depth and (depth.ready or depth.consumers))

    async def busy() -> bool:
        return bool(await store.parked(name)) or any([await is_in_use(queue) for queue in queues])

    if parked := await store.parked(name):
        raise ConfigError(
            f"`{name}` still has {parked:,} parked task(s). Let them end, or cancel them: "
            f"`reach tasks --capability {name}` lists them."
        )
    if name in fabric.directory.providers or await busy():
        raise in_use
    if await is_in_use(topology.dead_queue(name)):
        raise ConfigError(f"`{name}` still has dead letters. Replay or purge them first.")
    # Unbound, the queue gets no further task, so the second look holds until it is deleted.
    bindings = [part for part in topology.capability(name) if isinstance(part, Binding)]
    bindings += [topology.name_binding(alias, name) for alias in names if alias != name]
    for binding in bindings:
        await transport.unbind(binding)
    if await busy():
        await transport.declare([*bindings])
        raise in_use
    for queue in (*queues, topology.dead_queue(name)):
        await transport.delete(queue)
    for lane in lanes:
        await store.put("lanes", lane, None)
    for section in ("capabilities", "paused", "delaying", "usual"):
        await store.put(section, name, None)
    for each in names:
        await store.put("names", each, None)
    await _announce(fabric)


async def _clear_alias(fabric: FabricConnection, name: str, capability: str) -> None:
    store, directory = await fabric.store(), fabric.directory
    await store.put("names", name, None)
    await _announce(fabric)
    # A worker that still believed in the alias would bind it again.
    await directory.until(lambda: directory.resolve(name) == name, PATIENCE)
    if directory.resolve(name) != name:
        await store.put_new("names", name, capability)
        raise ConfigError(f"A running agent declares `{name}`. Remove it from the agent's `aliases` first.")
    await fabric.transport.unbind(fabric.topology.name_binding(name, capability))


async def set_paused(fabric: FabricConnection, capability: str, paused: bool) -> str:
    """Running tasks finish, and new ones queue. Gives the capability, for which an alias may have stood."""
    capability = await _known(fabric, capability)
    await (await fabric.store()).put("paused", capability, paused or None)
    await _announce(fabric)
    return capability


async def _known(fabric: FabricConnection, name: str) -> str:
    names: dict[str, str] = await (await fabric.store()).entries("names")
    if name not in names:
        hint = did_you_mean(name, names) or " `reach capabilities` lists what there is."
        raise ConfigError(f"No capability `{name:.120}`.{hint}", code="capability_not_found")
    return names[name]
