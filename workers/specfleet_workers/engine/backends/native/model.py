"""Turns a model into a program for decoder.c, going by the modules of its skeleton."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from specfleet_common.model.families import family_of, own_value
from specfleet_common.model.layer_states import RecurrentState, layer_states
from specfleet_workers.engine.backends.native.mixers import Attention, Mixers
from specfleet_workers.engine.backends.native.mlps import (
    activation_of,
    add_experts,
    add_mlp,
    add_router,
)
from specfleet_workers.engine.backends.native.program import (
    LOGITS,
    SLIM,
    WIDE,
    CProgram,
    Kind,
    Place,
    Program,
    X,
)
from specfleet_workers.engine.batch import Taps
from specfleet_workers.engine.weights.packing import Embedding, Packer

_VECTOR = 16
_WIDTHS = (
    *("hidden_size", "intermediate_size", "moe_intermediate_size"),
    *("shared_expert_intermediate_size", "hidden_size_per_layer_input"),
)
_BLOCK = Place("block")  # a block's output, where a norm comes before the residual sum
_HIDDEN = Place("hidden")  # the tapped states
_EXPERTS = Place("experts")
_PER_LAYER = Place("per layer")  # Gemma 4's inputs for each layer


def can_run_natively(config: Any) -> bool:
    """Tells whether the kernels have the model's layers, and its sizes are whole vectors."""
    if not family_of(config).is_native or not activation_of(config):
        return False
    sizes = [getattr(config, name, None) or 0 for name in _WIDTHS]
    for state in layer_states(config):
        if isinstance(state, RecurrentState):
            sizes += state.key_dim, state.value_dim
        else:
            sizes.append(state.head_dim)
    return not any(size % _VECTOR for size in sizes)


@dataclass(frozen=True)
class NativeModel:
    """A model's program and packed weights."""

    struct: CProgram
    attentions: dict[int, Attention]  # by layer. They have yet to be bound to a cache
    embeddings: list[Embedding]
    num_logits: int
    hidden_width: int
    taps: Taps
    kept: list[Any] = field(default_factory=list)  # all that the structs point to


def write_model(packer: Packer, taps: Taps) -> NativeModel:
    """Packs the source, whose experts must be split."""
    return _Writer(packer, taps).model


class _Writer:
    """The writer of a model's program, layer by layer."""

    def __init__(self, packer: Packer, taps: Taps) -> None:
        self._taps = taps
        self._skeleton = packer.source.skeleton
        config = self._skeleton.config
        self._per_layer_width: int = own_value(config, "hidden_size_per_layer_input") or 0
        num_logits = len(packer.source.tensors["lm_head.weight"])
        hidden_width = len(taps.layers) * config.hidden_size
        given = {LOGITS: num_logits, _HIDDEN: hidden_width, X: config.hidden_size}
        tables = ["model.embed_tokens"]
        if self._per_layer_width:
            given[_PER_LAYER] = config.num_hidden_layers * self._per_layer_width
            tables.append("model.embed_tokens_per_layer")
        self._program = program = Program(packer, given)
        head = program.matrices([["lm_head"]])
        program.pack()  # first, so that an embedding that is tied to it can share it
        embeddings = [self._embedding(path) for path in tables]
        self._mixers = Mixers(program, taps)
        if self._per_layer_width:
            self._add_per_layer_inputs()
        for index in range(config.num_hidden_layers):
            self._add_tap(index, X)
            self._add_layer(index)
        if not taps.norms_last:
            self._add_tap(config.num_hidden_layers, X)
        program.norm(self._weight("model", "norm"), X, SLIM)
        if taps.norms_last:
            self._add_tap(config.num_hidden_layers, SLIM)
        program.add(Kind.MULTIPLY, SLIM, LOGITS, num_logits, head)
        if cap := own_value(config, "final_logit_softcapping"):
            program.add(Kind.SOFT_CAP, LOGITS, LOGITS, num_logits, number=cap)
        self.model = NativeModel(
            program.finish(),
            self._mixers.attentions,
            embeddings,
            num_logits,
            hidden_width,
            taps,
            program.kept,
        )

    def _embedding(self, path: str) -> Embedding:
        embedding = self._program.packer.embedding(path)
        assert isinstance(embedding, Embedding)
        factor = getattr(self._skeleton.get_submodule(path), "scalar_embed_scale", None)
        return replace(embedding, factor=factor)

    def _weight(self, path: str, norm: str) -> Tensor | None:
        offset = family_of(self._program.config).norm_offset
        return self._program.vector(f"{path}.{norm}.weight", offset)

    def _add_tap(self, index: int, source: Place) -> None:
        width = self._program.config.hidden_size
        for place, layer in enumerate(self._taps.layers):
            if layer == index:
                self._program.add(Kind.SCALE, source, _HIDDEN.at(place * width), width, number=1.0)
        if index == self._mixers.last_tap:
            self._program.narrow()

    def _add_layer(self, index: int) -> None:
        program, path = self._program, f"model.layers.{index}"
        layer = self._skeleton.get_submodule(path)
        weight = partial(self._weight, path)
        program.norm(weight("input_layernorm"), X, SLIM)
        output = self._mixers.add(index, path)
        if not hasattr(layer, "pre_feedforward_layernorm"):
            program.multiply([output], SLIM, X, adds=True)
            program.norm(weight("post_attention_layernorm"), X, SLIM)
            add_mlp(program, f"{path}.mlp", X, adds=True)
            return
        # Gemma norms each block's output too.
        program.multiply([output], SLIM, _BLOCK)
        program.norm(weight("post_attention_layernorm"), _BLOCK, X, adds=True)
        program.norm(weight("pre_feedforward_layernorm"), X, SLIM)
        add_mlp(program, f"{path}.mlp", _BLOCK, adds=False)
        if hasattr(layer, "experts"):
            self._add_experts_beside_mlp(path)
        program.norm(weight("post_feedforward_layernorm"), _BLOCK, X, adds=True)
        if self._per_layer_width:
            self._add_per_layer_block(index, path)
        if (scalar := program.vector(f"{path}.layer_scalar")) is not None:
            program.add(Kind.SCALE, X, X, program.config.hidden_size, number=float(scalar))

    def _add_experts_beside_mlp(self, path: str) -> None:
        program, config = self._program, self._program.config
        weight, place = partial(self._weight, path), program.packer.place
        program.norm(weight("post_feedforward_layernorm_1"), _BLOCK, _BLOCK)
        program.norm(place(f"{path}.router.scale") * config.hidden_size**-0.5, X, SLIM)
        add_router(program, f"{path}.router.proj")
        program.norm(weight("pre_feedforward_layernorm_2"), X, SLIM)
        scales = place(f"{path}.router.per_expert_scale")
        add_experts(program, f"{path}.experts", _EXPERTS, config.top_k_experts, scales=scales)
        program.norm(weight("post_feedforward_layernorm_2"), _EXPERTS, _BLOCK, adds=True)

    def _add_per_layer_inputs(self) -> None:
        """Mixes each layer's own embedding with a projection of the first."""
        program, model = self._program, self._skeleton.model
        width = program.multiply(["model.per_layer_model_projection"], X, WIDE)
        program.add(Kind.SCALE, WIDE, WIDE, width, number=model.per_layer_model_projection_scale)
        weight = self._weight("model", "per_layer_projection_norm")
        program.norm(weight, WIDE, _PER_LAYER, program.config.num_hidden_layers, adds=True)
        program.add(Kind.SCALE, _PER_LAYER, _PER_LAYER, width, number=model.per_layer_input_scale)

    def _add_per_layer_block(self, index: int, path: str) -> None:
        program, width = self._program, self._per_layer_width
        program.multiply([f"{path}.per_layer_input_gate"], X, WIDE)
        activation = activation_of(program.config)
        program.add(
            Kind.ACTIVATE, WIDE, WIDE, width, activation, other=_PER_LAYER.at(index * width)
        )
        program.multiply([f"{path}.per_layer_projection"], WIDE, _BLOCK)
        program.norm(self._weight(path, "post_per_layer_input_norm"), _BLOCK, X, adds=True)
