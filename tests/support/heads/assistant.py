"""A tiny Gemma 4 assistant, which is transformers' own, and its files."""

from functools import lru_cache

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import gguf_conversion, gguf_files, models


@lru_cache(maxsize=8)
@torch.no_grad()
def _target_output(target, texts):
    model = models.stock_model(target).model
    return model(torch.tensor(texts), use_cache=False, return_shared_kv_states=True)


def calmed(model):
    """Softens a random Gemma 4's attention and blocks, which magnify any rounding."""
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data *= 0.25
        for name, norm in layer.named_children():
            if name.startswith("post_"):
                norm.weight.data *= 0.3
    return model


class Assistant(nn.Module):
    """`layers` overrides the config of its layers, whose keys are otherwise the target's."""

    def __init__(self, target, clusters=None, seed=1, **layers):
        super().__init__()
        self.target = target
        served = models.stock_model(target).config
        full = served.per_layer_config[served.num_hidden_layers - 1]
        values = {
            "model_type": served.model_type,
            "vocab_size": served.vocab_size,
            "hidden_size": 32,
            "intermediate_size": 96,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "sliding_window": served.sliding_window,
            "max_position_embeddings": served.max_position_embeddings,
            "num_attention_heads": 4,
            "num_key_value_heads": served.per_layer_config[0].num_key_value_heads,
            "head_dim": served.per_layer_config[0].head_dim,
            "num_global_key_value_heads": full.num_key_value_heads,
            "global_head_dim": full.head_dim,
            "attention_k_eq_v": served.attention_k_eq_v,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
        }
        count, num_chosen = clusters or (1, 1)
        config = AutoConfig.for_model(
            served.model_type.replace("_text", "_assistant"),
            text_config=values | layers,
            backbone_hidden_size=served.hidden_size,
            use_ordered_embeddings=bool(clusters),
            num_centroids=count,
            centroid_intermediate_top_k=num_chosen,
        )
        torch.manual_seed(seed)
        self.model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        for name, tensor in self.model.state_dict().items():
            if name.endswith("token_ordering"):
                tensor.copy_(torch.randperm(len(tensor)))
            else:
                tensor.normal_(float(tensor.dim() == 1), 0.15)
        calmed(self.model)

    def forward(self, tokens, path):
        seen = _target_output(self.target, (tuple(tokens[:-1]),))
        state = seen.last_hidden_state[:, -1:]
        for token in (tokens[-1], *path):
            output = self.model(
                inputs_embeds=self._joined(torch.tensor([[token]]), state),
                position_ids=torch.tensor([[len(tokens) - 1]]),
                shared_kv_states=seen.shared_kv_states,
            )
            state = output.last_hidden_state
        return output.logits[0, 0]

    def guesses(self, texts, depth=3):
        """For training: every token but the first is a root, and each has a row."""
        seen = _target_output(self.target, tuple(map(tuple, texts.tolist())))
        states, model = seen.last_hidden_state, self.model
        windows = {"sliding_attention": model.model.config.sliding_window, "full_attention": 1e9}
        for step in range(1, depth + 1):
            tokens = texts[:, step:-1]
            rows = torch.arange(tokens.shape[1])
            ages = (rows[:, None] - torch.arange(texts.shape[1]))[None, None]
            x = model.model(
                inputs_embeds=model.pre_projection(self._joined(tokens, states[:, : len(rows)])),
                attention_mask={k: ((ages >= 0) & (ages <= w)).log() for k, w in windows.items()},
                position_ids=rows[None] + 1,
                shared_kv_states=seen.shared_kv_states,
                use_cache=False,
            ).last_hidden_state
            states = model.post_projection(x)
            yield model.lm_head(x), texts[:, step + 1 :]

    def _joined(self, tokens, states):
        embedded = models.stock_model(self.target).model.embed_tokens(tokens)
        return torch.cat([embedded.detach(), states], -1)

    def save(self, folder):
        self.model.save_pretrained(folder)
        return str(folder)

    def save_gguf(self, path, kind="F32", *, tensors=(), metadata=()):
        """Writes it as llama.cpp's converter does."""
        config = self.model.config
        layers = AutoModelForCausalLM.from_config(config.text_config)
        layers.model.load_state_dict(self.model.model.state_dict())
        sizes = gguf_conversion.sizes(layers) | {
            "embedding_length_out": config.backbone_hidden_size,
            "nextn_predict_layers": config.text_config.num_hidden_layers,
        }
        values = dict.fromkeys(f"gemma4.{key}" for key in sizes)
        values |= {f"gemma4-assistant.{key}": value for key, value in sizes.items()}
        values["general.architecture"] = "gemma4-assistant"
        projections = {
            f"nextn.{name}.weight": getattr(self.model, name).weight.detach()
            for name in ("pre_projection", "post_projection")
        }
        return gguf_files.save(
            layers,
            path,
            kind,
            metadata=values | dict(metadata),
            tensors=projections | dict(tensors),
        )
