"""The steps of the blocks that look back at a sequence: attention, and gated delta nets."""

import ctypes
from ctypes import c_float, c_int, c_size_t, c_void_p
from typing import Any

import torch

from specfleet_common.model.families import family_of
from specfleet_common.model.layer_states import PagedState, RecurrentState, layer_states
from specfleet_workers.engine.backends.native.layout import FLOAT_TYPES
from specfleet_workers.engine.backends.native.matrix import address, fields
from specfleet_workers.engine.backends.native.mlps import SILU
from specfleet_workers.engine.backends.native.program import SLIM, WIDE, Kind, Place, Program
from specfleet_workers.engine.batch import Taps
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.models.delta_net import PROJECTIONS


class Attention(ctypes.Structure):
    """`Attention` in attention_layer.h."""

    _fields_ = (
        *fields(c_void_p, "keys values query_norm key_norm value_norm sinks"),
        ("num_slots", c_size_t),
        *fields(c_int, "kv_type num_heads num_kv_heads dim window num_angles is_gated"),
        *fields(c_int, "key_column value_column"),
        *fields(c_float, "scale softcap eps"),
    )
    bound = ("keys", "values")  # which point into the cache

    def bind(self, cache: KVCache, layer: int) -> None:
        self.keys, self.values = map(address, cache.pools[layer])
        self.num_slots = cache.num_slots
        self.kv_type = FLOAT_TYPES.index(cache.shape.dtype)


class _CDeltaNet(ctypes.Structure):
    """`DeltaNet` in delta_net.h."""

    _fields_ = (
        *fields(c_void_p, "taps rates rate_biases"),
        *fields(c_int, "layer num_key_heads num_value_heads key_dim value_dim num_taps"),
    )


class Mixers:
    """The writer of each layer's first block, which takes `SLIM` and leaves its heads there."""

    def __init__(self, program: Program, taps: Taps) -> None:
        self._program = program
        self._states = layer_states(program.config)
        self.attentions: dict[int, Attention] = {}
        self._angles: set[Place] = set()  # that a step has filled
        # After this layer has stored them, the rows that need no logits are of no more use.
        self._last_storing = max(
            index
            for index, state in enumerate(self._states)
            if isinstance(state, RecurrentState) or state.source is None
        )
        # Unless a later tap needs them. Then that is where they leave.
        later = [layer for layer in taps.layers if taps.all_rows and layer > self._last_storing]
        self.last_tap = max(later, default=None)

    def add(self, index: int, path: str) -> str:
        """Appends the block, but for its last matrix, whose path it gives."""
        state = self._states[index]
        if isinstance(state, RecurrentState):
            self._add_delta_net(index, f"{path}.linear_attn", state)
            return f"{path}.linear_attn.out_proj"
        self._add_attention(index, f"{path}.self_attn", state)
        return f"{path}.self_attn.o_proj"

    def _add_attention(self, index: int, path: str, state: PagedState) -> None:
        program, config = self._program, self._program.config
        module = program.packer.source.skeleton.get_submodule(path)
        names = [name for name in ("qkv", "q", "k", "v") if getattr(module, f"{name}_proj", None)]
        outputs = program.multiply([f"{path}.{name}_proj" for name in names], SLIM, WIDE)
        width = config.num_attention_heads * state.head_dim
        kv_width = state.num_kv_heads * state.head_dim
        # A layer may have no keys and values of its own, or use its keys for both.
        num_parts = 2 if "qkv" in names else len(names) - 1
        query_width = outputs - num_parts * kv_width
        angles, num_angles = self._add_angles(index)
        offset = family_of(config).norm_offset
        ones = torch.ones(state.head_dim, dtype=torch.float32)
        self.attentions[index] = attention = Attention(
            query_norm=program.keep(program.vector(f"{path}.q_norm.weight", offset)),
            key_norm=program.keep(program.vector(f"{path}.k_norm.weight", offset)),
            value_norm=program.keep(ones if hasattr(module, "v_norm") else None),
            sinks=program.keep(program.vector(f"{path}.sinks")),
            num_heads=config.num_attention_heads,
            num_kv_heads=state.num_kv_heads,
            dim=state.head_dim,
            window=state.window or 0,
            num_angles=num_angles if getattr(module, "use_rope", True) else 0,
            is_gated=query_width > width,
            key_column=query_width,
            value_column=outputs - kv_width,
            scale=module.scaling,
            softcap=(config.model_type == "gemma2" and config.attn_logit_softcapping) or 0,
            eps=config.rms_norm_eps,
        )
        if state.source is None:
            program.add(Kind.STORE, WIDE, WIDE, 0, attention, other=angles)
        self._narrow_after(index)
        program.add(Kind.ATTEND, WIDE, SLIM, width, attention, other=angles)

    def _add_angles(self, index: int) -> tuple[Place, int]:
        """Gives the place of a layer's RoPE angles, which may be its kind's, and their number."""
        rotary: Any = self._program.packer.source.skeleton.model.rotary_emb
        kind = "" if hasattr(rotary, "inv_freq") else f"{self._program.config.layer_types[index]}_"
        frequencies = getattr(rotary, f"{kind}inv_freq").float().contiguous()
        count = len(frequencies)
        if (place := Place(f"{kind}angles")) not in self._angles:
            self._angles.add(place)
            scale = getattr(rotary, f"{kind}attention_scaling")
            self._program.add(
                Kind.ANGLES, place, place, count, frequencies, number=scale, repeats=2
            )
        return place, count

    def _add_delta_net(self, index: int, path: str, state: RecurrentState) -> None:
        program, place = self._program, self._program.packer.place
        program.multiply([f"{path}.{name}" for name in (*PROJECTIONS, "in_proj_z")], SLIM, WIDE)
        net = _CDeltaNet(
            program.keep(place(f"{path}.conv1d.weight")[:, 0].t().contiguous()),
            # In doubles, so that the last bit is the same on every processor.
            program.keep(place(f"{path}.A_log", torch.float64).exp().float()),
            program.keep(place(f"{path}.dt_bias")),
            sum(isinstance(before, RecurrentState) for before in self._states[:index]),
            state.num_key_heads,
            state.num_value_heads,
            state.key_dim,
            state.value_dim,
            state.num_taps,
        )
        width = state.num_value_heads * state.value_dim
        program.add(Kind.RECUR, WIDE, SLIM, width, net)
        self._narrow_after(index)
        program.norm(place(f"{path}.norm.weight"), SLIM, SLIM, state.num_value_heads)
        program.add(Kind.ACTIVATE, WIDE.at(state.num_inputs), SLIM, width, SILU, other=SLIM)

    def _narrow_after(self, index: int) -> None:
        if index == self._last_storing and self.last_tap is None:
            self._program.narrow()
