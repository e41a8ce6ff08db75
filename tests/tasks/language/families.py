"""A folder for a small model of each family. Each tensor is drawn from its own name, so `transformers` can load it.

tests/reference/families.json has the logits that transformers 5.27 gave for these folders.
"""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file

from cs_scaling import TransformerConfig
from cs_scaling.tasks.language.task import flat_model
from cs_scaling.tasks.language.tensor_names import tensor_names
from experiments.export_logits import FAMILIES, SHAPE

TOKENS = np.arange(40)[None] * 37 % 256


def write_folder(folder, family, dtype=np.float32, **changes):
    keys = SHAPE | FAMILIES[family] | {"model_type": family} | changes
    model, tensors = TransformerConfig(**keys), {}
    shapes = flat_model(model, 256).shapes
    for path, names in tensor_names(model, family, model.tie_word_embeddings).items():
        is_table = path in ("head", "embedding")
        shape = (model.vocab_size, model.hidden_size) if is_table else shapes[path][names.ndim :][::-1]
        for name in names.flat:
            drawn = np.random.RandomState(zlib.crc32(name.encode())).normal("norm" in name, 0.2, shape)
            tensors[name] = drawn.astype(dtype)
    folder.mkdir(parents=True)
    shards = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    (folder / "config.json").write_text(json.dumps(keys))
    return tensors
