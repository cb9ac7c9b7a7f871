"""The models to time. All are built locally, with random weights."""

import transformers
from torch import nn

MODELS = {
    "small": lambda: nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 32)),
    "resnet-50": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_labels=1000)
    ),
    "gpt-2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config()),
    "many": lambda: nn.Sequential(*(nn.Linear(456, 456) for _ in range(180))),
    "convnext-t": lambda: transformers.ConvNextModel(transformers.ConvNextConfig()),
    "bert-base": lambda: transformers.BertModel(transformers.BertConfig()),
}


def make_wide_network(layers):
    return nn.Sequential(*(nn.Linear(1581, 1581) for _ in range(layers)))  # 10 MB a layer


def count_bytes(model):
    """Return the size of the state dict in bytes, counting tied weights once."""
    return sum({value.data_ptr(): value.nbytes for value in model.state_dict().values()}.values())


def format_model_title(name, model):
    return f"{name} ({count_bytes(model) / 1e6:.3g} MB, {len(model.state_dict())} tensors)"
