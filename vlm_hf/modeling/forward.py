"""From a batch to its labels' log-probabilities. Each image is encoded once, and logits exist only at labels."""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from vlm_hf.errors import UserError
from vlm_hf.families import Family
from vlm_hf.modeling.batch import Batch, Images, Labels, Tensors, TowerInput
from vlm_hf.modeling.fast_path import FastPath, router_loss_function
from vlm_hf.modeling.feature_cache import FeatureWriter
from vlm_hf.modeling.kernels.attention import tree_arguments
from vlm_hf.modeling.kernels.loss import ExtraLogits, label_logprobs


class Output(NamedTuple):  # a tuple, since DDP and DeepSpeed look into those for the tensors to hook
    logprobs: torch.Tensor  # [labels], in fp32
    mask_logits: torch.Tensor | None = None  # [masks, side, side], of a grounded model
    router_loss: torch.Tensor | None = None  # of a mixture of experts that asks for it


@dataclass(frozen=True)
class Regularisers:
    """What only a training pass applies."""

    label_smoothing: float = 0.0
    neftune_noise_alpha: float | None = None
    temperature: float = 1.0  # at which the labels were sampled


@dataclass(frozen=True)
class Forward:
    """The fast forward pass of a decoder-only model."""

    model: PreTrainedModel
    family: Family
    path: FastPath
    writer: FeatureWriter | None = None
    last_features: Tensors = field(default_factory=dict)  # of the images that the last micro-batch ended with

    def run(self, batch: Batch, regularisers: Regularisers) -> Output:
        output = self.language_output(batch, regularisers.neftune_noise_alpha)
        logprobs = self._logprobs(output.last_hidden_state.flatten(0, 1), batch.labels, regularisers)
        return Output(logprobs, router_loss=self._router_loss(output, batch))

    def with_features(self, batch: Batch) -> Batch:
        """Encode the batch's images, and return it with their features in place of their pixels."""
        images = replace(_images_of(batch), cached=self._features(batch), tower_inputs=[], last_keys=[])
        return replace(batch, images=images)

    def language_inputs(self, batch: Batch, noise_alpha: float | None = None) -> dict[str, Any]:
        """Return the language model's inputs: the tokens' embeddings, with the images' in their slots."""
        return self._embed(batch, self._features(batch), noise_alpha)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return all logits of a few states, in fp32."""
        head = self.family.head(self.model)
        logits = self.model.get_output_embeddings()(head.scale * hidden).float()
        return head.softcap * (logits / head.softcap).tanh() if head.softcap else logits

    def language_output(
        self, batch: Batch, noise_alpha: float | None = None, cache: Cache | None = None
    ) -> ModelOutput:
        inputs = self.language_inputs(batch, noise_alpha)
        # Plain rows need no mask: their padding is on the right, where no token looks.
        if batch.tree is not None:
            two_way_layers = self.family.two_way_layers(self.model)
            tree = replace(batch.tree, two_way_layers=two_way_layers, whole_stretches=self.family.two_way_prompt)
            inputs |= tree_arguments(tree, batch.input_ids.device)
        if self.path.router_loss:
            inputs["output_router_logits"] = True
        language = self.family.language_model(self.model)
        return language(**inputs, position_ids=batch.position_ids, cache=cache, use_cache=cache is not None)

    def _router_loss(self, output: ModelOutput, batch: Batch) -> torch.Tensor | None:
        balance = router_loss_function(self.model)
        if balance is None:
            return None
        experts = output.router_logits[0].shape[-1]
        # It weighs each token by its value in the mask, so a shared token counts once for each example.
        return balance(
            output.router_logits, experts, self.model.config.get_text_config().num_experts_per_tok, batch.sharers
        )

    def _logprobs(self, hidden: torch.Tensor, labels: Labels, regularisers: Regularisers) -> torch.Tensor:
        layer = self.model.get_output_embeddings()
        head = self.family.head(self.model)
        temperature = regularisers.temperature
        softcap = head.softcap and head.softcap / temperature

        def at_labels(states: torch.Tensor) -> torch.Tensor:
            extra = self._extra_logits(states)
            smoothing = regularisers.label_smoothing
            return label_logprobs(states, layer.weight, labels.tokens, smoothing, extra, softcap)

        # All chunks lie inside one call of the layer, since under ZeRO-3 all ranks must make the same calls.
        return layer(head.scale / temperature * hidden.index_select(0, labels.predicted_at), work=at_labels)

    def _extra_logits(self, states: torch.Tensor) -> ExtraLogits | None:
        return None

    def _features(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Return each image's features at the deepest frozen point: after the projector, unless that learns."""
        images = _images_of(batch)
        features = dict(images.cached)
        for each in images.tower_inputs:
            keys = {key for key, _ in each.images}
            if each.continued and keys <= self.last_features.keys():
                features |= {key: self.last_features[key] for key in keys}
            else:
                features |= self._encode(batch, each)
        if images.last_keys:
            self.last_features.clear()
            # Copies, since a view would keep the features of the whole batch alive.
            self.last_features.update({key: features[key].clone() for key in set(images.last_keys)})
        return features

    def _encode(self, batch: Batch, inputs: TowerInput) -> Tensors:
        dtype = self.model.dtype
        pixels = {name: part.to(dtype) if part.is_floating_point() else part for name, part in inputs.pixels.items()}
        with torch.set_grad_enabled(self.path.features_learn and torch.is_grad_enabled()):
            encoded = self.family.encode_images(self.model, pixels, [tokens for _, tokens in inputs.images])
            if self.path.features_are_projected:
                encoded = self.family.project(self.model, encoded)
        features = {}
        for (key, _), value in zip(inputs.images, encoded, strict=True):
            features[key] = value.to(dtype)
            self._store(batch, key, features[key])
        return features

    def _store(self, batch: Batch, key: str, features: torch.Tensor) -> None:
        if self.writer and _images_of(batch).store:
            self.writer.put(key, features)

    def _embed(self, batch: Batch, features: dict[str, torch.Tensor], noise_alpha: float | None) -> dict[str, Any]:
        images = _images_of(batch)
        embedded = [features[key] for key in images.keys]
        if embedded and not self.path.features_are_projected:
            embedded = self.family.project(self.model, embedded, **images.qformer_inputs)
        if sum(len(image) for image in embedded) != len(images.slots):
            raise UserError("The images do not fit their tokens: one has changed in size. Prepare the data again.")
        embeds = self.family.embed_text(self.model, batch.input_ids)
        if noise_alpha:
            embeds = embeds + _neftune_noise(embeds, batch.own_lengths, noise_alpha)
        extras = self.family.language_extras(self.model, batch.input_ids)
        if not embedded:
            return extras | {"inputs_embeds": embeds}
        return extras | self.family.place_images(self.model, embeds, images.slots, torch.cat(embedded))


class EncoderDecoderForward(Forward):
    """The encoder takes the embeddings, and the stock decoder gives all logits."""

    def run(self, batch: Batch, regularisers: Regularisers) -> Output:
        language = self.family.generator(self.model)
        output = language(
            **self.language_inputs(batch, regularisers.neftune_noise_alpha),
            attention_mask=batch.attention_mask,
            decoder_input_ids=language.prepare_decoder_input_ids_from_labels(batch.decoder_labels),
            use_cache=False,
        )
        return Output(_logprobs_of(output.logits, batch, regularisers))


class StockForward(Forward):
    """The model's own forward pass, on padded rows."""

    def run(self, batch: Batch, regularisers: Regularisers) -> Output:
        forward = type(self.model).forward  # not the model's call, which this already runs inside
        inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, **batch.stock_inputs}
        if batch.decoder_labels is not None:
            inputs["labels"] = batch.decoder_labels
        elif "logits_to_keep" in inspect.signature(forward).parameters and len(batch.labels):
            width = batch.input_ids.shape[1]
            inputs["logits_to_keep"] = width - int((batch.labels.predicted_at % width).min())

        def add_noise(module: torch.nn.Module, ids: tuple, embeds: torch.Tensor) -> torch.Tensor:
            alpha = regularisers.neftune_noise_alpha
            if alpha and embeds.shape[:-1] == batch.input_ids.shape:
                return embeds + _neftune_noise(embeds, batch.own_lengths, alpha)
            return embeds

        with self.model.get_input_embeddings().register_forward_hook(add_noise):
            output = forward(self.model, **inputs, use_cache=False)
        router_loss = output.aux_loss if self.path.router_loss else None
        return Output(_logprobs_of(output.logits, batch, regularisers), router_loss=router_loss)


def _images_of(batch: Batch) -> Images:
    assert batch.images is not None
    return batch.images


def _logprobs_of(logits: torch.Tensor, batch: Batch, regularisers: Regularisers) -> torch.Tensor:
    labels = batch.labels
    width = (batch.input_ids if batch.decoder_labels is None else batch.decoder_labels).shape[1]
    # Counted from the right, since the logits of the first columns may have been left out.
    at_labels = logits[labels.predicted_at // width, labels.predicted_at % width - width].float()
    at_labels = at_labels / regularisers.temperature
    smoothing = regularisers.label_smoothing
    return -torch.nn.functional.cross_entropy(at_labels, labels.tokens, reduction="none", label_smoothing=smoothing)


def _neftune_noise(embeds: torch.Tensor, lengths: torch.Tensor, alpha: float) -> torch.Tensor:
    """Return NEFTune's noise, scaled by each example's own length. transformers would take that of the whole row."""
    scale = alpha * (lengths * embeds.shape[-1]).rsqrt()
    return torch.empty_like(embeds).uniform_(-1, 1) * scale.unsqueeze(-1).to(embeds.dtype)
