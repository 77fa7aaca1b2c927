"""Keeps a model's packed weights in the store, and makes an engine of them again."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import structlog
import torch
from torch import Tensor

from specfleet_common.model.card import ModelCard
from specfleet_common.model.layer_states import PagedState, RecurrentState
from specfleet_common.model.stamps import Stamps, stamp_files
from specfleet_common.model.store import Entry, Store
from specfleet_common.settings import WorkerSettings
from specfleet_workers.engine.assembly import PackedModel, assemble
from specfleet_workers.engine.backends.native.decoder import NativeDecoder
from specfleet_workers.engine.backends.native.image import Image, ImageWriter, Pointee
from specfleet_workers.engine.backends.native.library import library
from specfleet_workers.engine.backends.native.matrix import NativeMatrix
from specfleet_workers.engine.backends.native.memory import copy_of, gains_by_copying
from specfleet_workers.engine.backends.native.mixers import Attention
from specfleet_workers.engine.backends.native.model import NativeModel
from specfleet_workers.engine.backends.native.program import CProgram
from specfleet_workers.engine.batch import Taps
from specfleet_workers.engine.cache.kv_cache import KVShape
from specfleet_workers.engine.cache.memory import count_mapped
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.parallel.ranks import Ranks
from specfleet_workers.engine.weights.packing import Embedding, PackedMatrix

# The settings that change neither what is packed nor what runs it. All others are in the key.
_NOT_DECIDING = {
    *("device", "threads", "max_context", "prefill_chunk", "tree_rows"),
    *("kv_cache_gb", "kv_cache_fraction", "prefix_cache", "served_model_name", "chat_template"),
}
_STATES = {kind.__name__: kind for kind in (PagedState, RecurrentState)}

log = structlog.get_logger()


class StoredWeights:
    """One model's entry in the store, for the native kernels on one rank.

    It has the packed matrices. If the native decoder ran them without a head, it also has its
    program, and then neither the model's files nor transformers are needed.
    """

    def __init__(
        self, store: Store, card: ModelCard, settings: WorkerSettings, *, has_head: bool
    ) -> None:
        self._store = store
        self._card = card
        self._settings = settings
        self._has_head = has_head
        self._before = self._stamp()
        self._entry = store.read(self._key(self._before), self._before)

    @property
    def has_program(self) -> bool:
        return self._entry is not None and not self._has_head and "program" in self._entry.values

    def matrices(self) -> dict[str, PackedMatrix]:
        """Gives the stored matrices by their names in `Packer.packed`, if there are any."""
        if not self._entry:
            return {}
        image = self._open(self._entry)
        names = self._entry.values["matrices"]
        return {layers: image.struct(NativeMatrix, name) for layers, name in names.items()}

    def engine(self) -> Engine:
        assert self._entry
        values = self._entry.values
        model = _read_model(self._open(self._entry), values["program"])
        layers = [_STATES[kind](**sizes) for kind, sizes in values["layers"]]
        shape = KVShape(layers, getattr(torch, values["kv_dtype"]), transposed_keys=True)
        packed = PackedModel(partial(NativeDecoder, model), shape, **values["engine"])
        engine = assemble(packed, self._card, self._settings, Ranks(torch.device("cpu")))
        return replace(engine, details=values["details"])

    def note_downloads(self) -> None:
        """Must be called between opening the model's files and reading their weights."""
        self._before = self._stamp() | self._before

    def keep(self, matrices: dict[str, PackedMatrix], engine: Engine) -> None:
        """Stores what a fresh load has made, unless the files changed under it."""
        stamps = self._stamp()
        if self._entry or stamps != self._before or not self._card.stamps.items() <= stamps.items():
            return
        key = self._key(stamps)
        self._entry = self._store.read(key, stamps)  # another worker may have been quicker
        if not self._entry and self._store.write(key, stamps, _describe(matrices, engine)):
            self._entry = self._store.read(key, stamps)

    def _open(self, entry: Entry) -> Image:
        if gains_by_copying(entry.blocks):
            log.info("copying the stored weights, which the system has mapped in small pages")
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                return Image(list(pool.map(copy_of, entry.blocks)))
        image = Image(entry.blocks)
        count_mapped(image, sum(map(len, entry.blocks)))
        return image

    def _stamp(self) -> Stamps:
        stamps = stamp_files(self._settings.model_name, self._settings.revision)
        if lora := getattr(self._settings, "lora", None):
            adapter = stamp_files(lora, None)
            return stamps | adapter if stamps and adapter else {}
        return stamps

    def _key(self, stamps: Stamps) -> list[object]:
        role = type(self._settings).__name__
        chosen = self._settings.model_dump(exclude=_NOT_DECIDING)
        folders = sorted({str(Path(path).parent) for path in stamps})
        kernels = Path(library()._name).name  # which tells the compiler and the processor
        ends = self._card.eos_tokens  # which are among the stored details
        return ["weights", role, chosen, folders, kernels, ends, self._has_head]


def _describe(matrices: dict[str, PackedMatrix], engine: Engine) -> Entry:
    natives = {name: each for name, each in matrices.items() if isinstance(each, NativeMatrix)}
    objects: list[Pointee | None] = [*natives.values()]
    model = None
    if isinstance(engine.decoder, NativeDecoder) and not engine.head:
        model = engine.decoder.model
        objects += [model.struct, *model.kept, *(_table_of(each) for each in model.embeddings)]
    writer = ImageWriter(objects)
    values: dict[str, Any] = {"matrices": {n: writer.name(each) for n, each in natives.items()}}
    if model:
        shape = engine.cache.shape
        values |= {
            "program": _name_model(writer, model),
            "layers": [(type(state).__name__, asdict(state)) for state in shape.layers],
            "kv_dtype": str(shape.dtype).removeprefix("torch."),
            "engine": {n: getattr(engine, n) for n in ("kernel", "fingerprint", "expert_rows")},
            "details": engine.details,
        }
    return Entry(values, writer.blocks)


def _table_of(embedding: Embedding) -> Pointee:
    assert isinstance(embedding.table, Tensor | NativeMatrix)
    return embedding.table


def _name_model(writer: ImageWriter, model: NativeModel) -> dict[str, Any]:
    return {
        "struct": writer.name(model.struct),
        "attentions": [(layer, writer.name(each)) for layer, each in model.attentions.items()],
        "embeddings": [(writer.name(_table_of(each)), each.factor) for each in model.embeddings],
        "num_logits": model.num_logits,
    }


def _read_model(image: Image, names: dict[str, Any]) -> NativeModel:
    def table(name: Any) -> Tensor | NativeMatrix:
        return image.struct(NativeMatrix, name) if isinstance(name, int) else image.tensor(name)

    return NativeModel(
        struct=image.struct(CProgram, names["struct"]),
        attentions={layer: image.struct(Attention, name) for layer, name in names["attentions"]},
        embeddings=[Embedding(table(name), torch.float32, by) for name, by in names["embeddings"]],
        num_logits=names["num_logits"],
        hidden_width=0,
        taps=Taps(),
    )
