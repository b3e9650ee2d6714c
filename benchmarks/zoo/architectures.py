"""Small members of each family, with random weights and inputs of modest size."""

from dataclasses import dataclass, field
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

_TOKENS = 32


@dataclass(frozen=True)
class Architecture:
    library: str
    name: str
    #: The side of the image; None for a text model.
    side: int | None = 64
    #: Arguments of the constructor, or of the configuration for transformers.
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return f"{self.library}-{self.name}"

    def build(self) -> nn.Module:
        model: nn.Module
        if self.library == "timm":
            model = timm.create_model(self.name, **self.options)
        elif self.library == "torchvision":
            model = torchvision.models.get_model(self.name, **self.options)
        else:
            kind = getattr(transformers, self.name)
            model = kind(kind.config_class(**self.options))
        return model

    def example(self, model: Any, rows: int) -> tuple[Tensor] | dict[str, Tensor]:
        if self.side is not None:
            return (torch.randn(rows, 3, self.side, self.side),)
        ids = torch.randint(3, model.config.vocab_size, (rows, _TOKENS))
        mask = torch.ones_like(ids)
        mask[-1, _TOKENS // 2 :] = 0
        example = {"input_ids": ids, "attention_mask": mask}
        if model.config.is_encoder_decoder:
            example["decoder_input_ids"] = ids[:, : _TOKENS // 4].clone()
        return example


def _torchvision(name: str, side: int = 64, **options: Any) -> Architecture:
    return Architecture("torchvision", name, side, options)


def _timm(name: str, side: int = 64, **options: Any) -> Architecture:
    return Architecture("timm", name, side, options)


def _transformers(name: str, side: int | None = None, **options: Any) -> Architecture:
    return Architecture("transformers", name, side, options)


_SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
_DECODER = {**_SMALL, "intermediate_size": 688, "num_key_value_heads": 2, "vocab_size": 8000}

ARCHITECTURES = (
    _torchvision("resnet18"),
    _torchvision("resnet50"),
    _torchvision("squeezenet1_1"),
    _torchvision("googlenet", init_weights=True),
    _torchvision("mobilenet_v2"),
    _torchvision("mobilenet_v3_small"),
    _torchvision("shufflenet_v2_x0_5"),
    _torchvision("mnasnet0_5"),
    _torchvision("efficientnet_b0"),
    _torchvision("regnet_y_400mf"),
    _torchvision("lraspp_mobilenet_v3_large", weights_backbone=None),
    _timm("resnext26ts"),
    _timm("densenet121", block_config=(2, 4, 6, 4)),
    _timm("vovnet39a"),
    _timm("mobilenetv4_conv_small"),
    _timm("tf_efficientnet_lite0"),
    _timm("ghostnet_050"),
    _timm("convnext_atto"),
    _timm("convnextv2_atto"),
    _timm("nf_regnet_b0"),
    _timm("vit_tiny_patch16_224", img_size=64),
    _timm("swin_tiny_patch4_window7_224", 128, img_size=128, window_size=4, depths=(2, 2, 2, 2)),
    _timm("mixer_s32_224", 128, img_size=128),
    _timm("poolformer_s12"),
    _timm("mobilevit_xxs", 128),
    _transformers("DistilBertForSequenceClassification"),
    _transformers("BertForMaskedLM", **_SMALL, intermediate_size=1024),
    _transformers("RobertaForSequenceClassification", **_SMALL, intermediate_size=1024),
    _transformers("AlbertForSequenceClassification", **_SMALL, intermediate_size=1024),
    _transformers("GPT2LMHeadModel", n_embd=256, n_layer=4, n_head=4),
    _transformers("LlamaForCausalLM", **_DECODER),
    _transformers("Qwen2ForCausalLM", **_DECODER, tie_word_embeddings=True),
    _transformers("T5ForConditionalGeneration", d_model=256, d_ff=1024, num_layers=2, num_heads=4),
    _transformers("SegformerForSemanticSegmentation", 64),
)
